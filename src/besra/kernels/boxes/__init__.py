"""Device-independent box arithmetic: IoU, decoding, sort keys and Soft-NMS decay."""
