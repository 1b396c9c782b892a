"""Histograms of oriented gradients (HOG), in OpenCV's and ACL's variants, as a line-buffered pipeline.

    pixels -> gradients -> histograms -> blocks -> scores

The stages form a tree: one that several models share has several consumers. On the CPU each pushes one row at
a time through a ring buffer, so the working set stays in cache and depends only on the image's width.
Every stage is vectorized along x.
"""
