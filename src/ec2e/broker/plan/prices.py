"""What an instance is taken to cost."""

from ec2e.protocol.fleet import CapacityPool, InstanceType, Market


def price_of(type: InstanceType, pool: CapacityPool) -> float | None:
    """Dollars an hour. Spot never costs more than on-demand, which stands in for an unknown spot price."""
    if pool.market is Market.SPOT:
        return type.spot_prices.get(pool.zone, type.on_demand_price)
    return type.on_demand_price
