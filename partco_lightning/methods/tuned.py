from partco_lightning.methods.simgcd import SimGCD


class Tuned(SimGCD):
    default_clustering = "balanced"
