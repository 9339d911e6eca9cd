"""Scene models: object localization, tracking through occlusion, and rollouts."""
