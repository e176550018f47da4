from hypothesis import HealthCheck, settings

# By default Hypothesis fails an example that takes 200 ms, which any can on a busy machine.
settings.register_profile("untimed", deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("untimed")
