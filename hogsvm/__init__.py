"""Detection of faces and other objects. Each name's module is imported on first use."""

lazy from hogsvm.boxes import box_iou, nms
lazy from hogsvm.cnn.detector import CNNDetector
lazy from hogsvm.cnn.from_labels import cnn_detector_from_labels
lazy from hogsvm.coco_evaluation import coco_average_precision, evaluate_coco
lazy from hogsvm.detector import Detector
lazy from hogsvm.evaluation import PrecisionRecallCurve, average_precision, precision_recall
lazy from hogsvm.faces.alignment import align_faces
lazy from hogsvm.faces.anonymization import anonymize_faces
lazy from hogsvm.faces.detection import find_faces
lazy from hogsvm.faces.results import Face, Faces
lazy from hogsvm.faces.tracking import FaceTracker
lazy from hogsvm.features import hog, hog_batch
lazy from hogsvm.image_pyramid import Level, pyramid
lazy from hogsvm.sliding_window import ScoreMap, Windows
lazy from hogsvm.svm import LinearSVM
lazy from hogsvm.training.from_labels import detector_from_labels
lazy from hogsvm.training.loop import train_detector
lazy from hogsvm.training.mining import hard_negatives
lazy from hogsvm.training.report import DetectionReport, evaluate_detector
lazy from hogsvm.training.sampling import positive_crops, random_negatives
lazy from hogsvm.verifier import Verifier

__all__ = [
    "CNNDetector",
    "DetectionReport",
    "Detector",
    "Face",
    "FaceTracker",
    "Faces",
    "Level",
    "LinearSVM",
    "PrecisionRecallCurve",
    "ScoreMap",
    "Verifier",
    "Windows",
    "align_faces",
    "anonymize_faces",
    "average_precision",
    "box_iou",
    "cnn_detector_from_labels",
    "coco_average_precision",
    "detector_from_labels",
    "evaluate_coco",
    "evaluate_detector",
    "find_faces",
    "hard_negatives",
    "hog",
    "hog_batch",
    "nms",
    "positive_crops",
    "precision_recall",
    "pyramid",
    "random_negatives",
    "train_detector",
]
