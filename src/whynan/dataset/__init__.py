"""`whynan dataset`: lint for Darknet and YOLO labels, images and cfg files."""
