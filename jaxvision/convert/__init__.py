"""Everything foreign, in and out: convert, then verify. PyTorch is imported only where a live module is involved."""
