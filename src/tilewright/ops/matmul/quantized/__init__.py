"""Linear layers whose weights have 4 or 8 bits.

`weights.py` defines the format, and `conversion.py` has the operators that make it. For a few tokens, `dispatch.py`
streams the packed weights through the Gluon kernel that `launch.py` picks, or a kernel of `portable.py`. For many, it
dequantizes them first.
"""
