"""Each benchmark in its official layout, with six classes of six images in each split."""

import pickle

import numpy as np
from scipy.io import savemat

from tests.support.making import photo, save

EACH = 6


def _images(ids, train):
    return [
        (label, photo(label, index + (0 if train else EACH)))
        for label in ids
        for index in range(EACH)
    ]


def _write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def cub(root, ids=(0, 1, 2, 3, 5, 7), each=EACH, tests=EACH):
    folder, rows = root / "CUB_200_2011", []
    for label in ids:
        for index in range(each + tests):
            rows.append((f"{label + 1:03}.Bird_{label}/{index}.jpg", label + 1, int(index < each)))
            save(photo(label, index), folder / "images" / rows[-1][0])
    for column, name in enumerate(("images", "image_class_labels", "train_test_split")):
        _write(folder / f"{name}.txt", [f"{n} {row[column]}" for n, row in enumerate(rows, 1)])
    return root


def cars(root, copy="torchvision"):
    folder = root / "stanford_cars"
    names = [f"Car {letter}/V" for letter in "FEDCBA"]  # not in alphabetical order
    box = [(name, "i4") for name in ("bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2")]
    merged = []
    for split in ("train", "test"):
        rows = []
        for number, (label, image) in enumerate(_images(range(6), split == "train"), 1):
            name = f"{number:05}.jpg"
            merged.append((f"car_ims/{len(merged):06}.jpg", label + 1, split == "test"))
            path = {
                "doubled": f"cars_{split}/cars_{split}/{name}",
                "folders": f"car_data/car_data/{split}/{names[label].replace('/', '-')}/{name}",
                "merged": merged[-1][0],
            }
            save(image, folder / path.get(copy, f"cars_{split}/{name}"))
            rows.append((1, 1, 9, 9, label + 1, name))
        if copy == "folders":
            _write(folder / f"anno_{split}.csv", [f"{r[5]},1,1,9,9,{r[4]}" for r in reversed(rows)])
            _write(folder / "names.csv", names)
        elif copy != "merged":
            devkit = folder / ("" if copy == "flat" else "devkit")
            devkit.mkdir(exist_ok=True)
            tests = (folder if copy == "torchvision" else devkit) / "cars_test_annos_withlabels.mat"
            table = np.array(rows, [*box, ("class", "i4"), ("fname", "O")])
            savemat(
                tests if split == "test" else devkit / "cars_train_annos.mat",
                {"annotations": table},
            )
            savemat(devkit / "cars_meta.mat", {"class_names": np.array(names, "O")})
    if copy in ("merged", "doubled"):
        table = np.array(merged, [("relative_im_path", "O"), ("class", "i4"), ("test", "i4")])
        savemat(
            folder / "cars_annos.mat", {"annotations": table, "class_names": np.array(names, "O")}
        )
    return root


def aircraft(root):
    folder = root / "fgvc-aircraft-2013b" / "data"
    for at, split in enumerate(("trainval", "test")):
        lines = []
        for number, (label, image) in enumerate(_images(range(8), not at)):
            save(image, folder / "images" / f"00{at}{number:04}.jpg")
            lines.append(f"00{at}{number:04} Boeing 7{label}7")
        _write(folder / f"images_variant_{split}.txt", lines)
    return root


def pets(root):
    folder = root / "oxford-iiit-pet"
    for split in ("trainval", "test"):
        lines = []
        for number, (label, image) in enumerate(_images(range(16, 22), split != "test")):
            stem = f"breed_{label}_{number + 100 * (split == 'test')}"
            save(image, folder / "images" / f"{stem}.jpg")
            lines.append(f"{stem} {label + 1} 1 1")
        _write(folder / "annotations" / f"{split}.txt", lines)
    return root


def _cifar(folder, files, meta, label, ids):
    folder.mkdir(parents=True)
    for train, names in zip((True, False), files, strict=True):
        labels, images = zip(*_images(ids, train), strict=True)
        data = np.stack([np.asarray(i.resize((32, 32))).transpose(2, 0, 1).ravel() for i in images])
        for name, some in zip(names, np.array_split(range(len(data)), len(names)), strict=True):
            content = {"data": data[some], f"{label}s": [labels[row] for row in some]}
            (folder / name).write_bytes(pickle.dumps(content, protocol=2))
    names = [f"thing{number}" for number in range(max(ids) + 1)]
    (folder / meta).write_bytes(pickle.dumps({f"{label}_names": names}, protocol=2))
    return folder.parent


def cifar10(root):
    files = [f"data_batch_{number}" for number in range(1, 6)], ["test_batch"]
    return _cifar(root / "cifar-10-batches-py", files, "batches.meta", "label", range(8))


def cifar100(root):
    files = ["train"], ["test"]
    return _cifar(root / "cifar-100-python", files, "meta", "fine_label", range(77, 83))


def _class_folders(root, splits, name, ids, each=EACH):
    for at, split in enumerate(splits):
        for label in ids:
            for index in range(each):
                save(photo(label, index + at * each), root / split / name(label) / f"{index}.JPEG")
    return root


def imagenet100(root):
    for label in range(1000):
        (root / "train" / f"n{label:08}").mkdir(parents=True)
    ids = np.random.RandomState(0).permutation(1000)[:100].tolist()
    return _class_folders(root, ("train", "val"), lambda label: f"n{label:08}", ids, each=1)


def imagenet1k(root):
    return _class_folders(root, ("train", "val"), lambda label: f"n{label:08}", range(6))


def herbarium19(root):
    return _class_folders(root, ("small-train", "small-validation"), str, (0, 1, 2, 10, 11, 100))
