"""The stages in their order, and reading what they have made."""

from redistill.jobs import experts, recover_plan, relabel, squeeze, train
from redistill.jobs.job import Products
from redistill.recipe.schema import Recipe
from redistill.sources.split import Split

ORDER = {stage.name: stage for stage in (squeeze.STAGE, experts.STAGE, recover_plan.STAGE, relabel.STAGE, train.STAGE)}


def stages_before(name: str) -> list[str]:
    return list(ORDER)[: list(ORDER).index(name)]


def read_products(recipe: Recipe, stage: str, split: Split | None = None) -> Products:
    """What is on disk of the stages that come before the named one."""
    products = Products(split or Split(recipe.data, recipe.split_seed))
    for name in stages_before(stage):
        products = ORDER[name].read(recipe, products)
    return products
