"""Graphs of scalar arithmetic: how they are made, stored, differentiated and printed as C++."""
