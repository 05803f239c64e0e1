"""`partco doctor`: each path that this machine has, against the CPU's answer in float32."""

from partco_lightning.doctor.examination import examine

__all__ = ["examine"]
