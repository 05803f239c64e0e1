"""Hosts: GCD methods as LightningModules. They know nothing about parts."""

from partco_lightning.requirements import importing

with importing("partco_lightning.methods"):
    from partco_lightning.methods.cms import CMS
    from partco_lightning.methods.debgcd import DebGCD
    from partco_lightning.methods.frozen import Frozen
    from partco_lightning.methods.gcd import GCD
    from partco_lightning.methods.host import Host
    from partco_lightning.methods.hyp_simgcd import HypSimGCD
    from partco_lightning.methods.legogcd import LegoGCD
    from partco_lightning.methods.protogcd import ProtoGCD
    from partco_lightning.methods.selex import SelEx
    from partco_lightning.methods.simgcd import SimGCD
    from partco_lightning.methods.sptnet import SPTNet
    from partco_lightning.methods.tuned import Tuned

__all__ = [
    "CMS",
    "GCD",
    "DebGCD",
    "Frozen",
    "Host",
    "HypSimGCD",
    "LegoGCD",
    "ProtoGCD",
    "SPTNet",
    "SelEx",
    "SimGCD",
    "Tuned",
]
