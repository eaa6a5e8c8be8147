"""All that touches the outside: the attached GPU, NVRTC, the caches and tuning files."""
