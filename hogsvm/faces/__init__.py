"""Faces with the pretrained models: detection, head pose, alignment, anonymization and tracking."""

lazy from hogsvm.faces.detection import find_faces
lazy from hogsvm.faces.results import Faces

__all__ = ["Faces", "find_faces"]
