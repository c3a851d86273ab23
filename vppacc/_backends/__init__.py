"""The devices behind one small interface: cpu, emu and cuda."""
