"""`redistill compress`: the same batches under another codec, without the teacher."""

from pathlib import Path

from redistill.errors import RedistillError
from redistill.labels.store import LabelStore
from redistill.labels.writing import choose_codec, write_store
from redistill.recipe.schema import ENCODING_KEYS, Recipe
from redistill.store.manifest import Spec
from redistill.store.output import Output


def compress(source: Path, out: Path, recipe: Recipe, overwrite: bool) -> None:
    if out.resolve().is_relative_to(source.resolve()):
        raise RedistillError(f"--out must be outside {source}, which is never changed")
    store = LabelStore(source)
    old, layout, catalog = store.manifest.spec, store.layout, store.catalog()
    inputs = {"images": old.inputs.get("images", ""), "labels": old.identity}
    spec = Spec(kind="labels", settings=old.settings | old.extent | recipe.settings(*ENCODING_KEYS), inputs=inputs)
    plan_bytes = sum(len(plan.pack()) for plan, _ in store)
    choice = choose_codec(recipe.relabel, spec, layout, plan_bytes, len(catalog.pack()))
    write_store(Output(out, spec), layout, catalog, choice.fit(iter(store)), iter(store), overwrite)
