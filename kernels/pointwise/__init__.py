"""Elementwise kernels. They are limited by memory bandwidth, so each reads and writes every tensor once."""
