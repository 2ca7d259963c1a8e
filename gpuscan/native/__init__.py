"""The native path: C++ that repeats a call which Python has checked and planned once.

It only saves time. Whatever it declines, or if it cannot be loaded, Python gives the same result.
"""
