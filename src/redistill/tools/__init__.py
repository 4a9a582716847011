"""What is done with finished outputs.

inspect, verify, compress    `inspection`, `compression`
add, dataset                 `adding`, `image_set`
predict, export              `predicting` and `exporting`, with `student`
pack, push, pull             `packing` and `pulling`, with `pack_format`, `distilled_set`, `card` and `older_packs`
import                       `tensor_import` and `imported_folder`, with `tensor_files`, `label_order` and `likeness`

`run_folder` finds the outputs, and `pictures` draws them. A file whose name the user chose is written through
`outputs.replacing`.
"""
