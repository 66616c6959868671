"""What every layer uses: files, limits, devices, processes and the plain form of maps."""
