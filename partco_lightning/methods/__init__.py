"""Hosts: GCD methods as LightningModules. They know nothing about parts."""

from partco_lightning.requirements import importing

with importing("partco_lightning.methods"):
    from partco_lightning.methods.frozen import Frozen
    from partco_lightning.methods.gcd import GCD
    from partco_lightning.methods.host import Host
    from partco_lightning.methods.selex import SelEx
    from partco_lightning.methods.simgcd import SimGCD
    from partco_lightning.methods.sptnet import SPTNet
    from partco_lightning.methods.tuned import Tuned

__all__ = ["GCD", "Frozen", "Host", "SPTNet", "SelEx", "SimGCD", "Tuned"]
