"""What exists only so that code written for NineToothed runs: its signatures, `build` and its C entry points."""
