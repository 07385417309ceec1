"""Where each framework keeps weights and gradients. None of these imports its framework."""
