// NVRTC knows abs, malloc and free.
