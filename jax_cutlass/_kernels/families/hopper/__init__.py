"""The `hopper` family: TMA loads the factors, and warpgroups multiply them with wgmma."""
