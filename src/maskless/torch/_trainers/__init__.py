"""Keys the steps of a trainer, with ids that come from each sample's place in its step."""
