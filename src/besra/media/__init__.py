"""Find, decode, annotate and encode images and videos."""
