"""What each kind of comparison brings to the pipeline: how it aligns tensors, and how it annotates findings."""
