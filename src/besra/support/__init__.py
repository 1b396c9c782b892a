"""General utilities, independent of object detection."""
