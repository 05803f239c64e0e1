"""The whole first view, and maps that are found by the batch's ids."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from partco_lightning import PartCo, PartCoError, PartCoWarning, WholeFirstView, cache_tokens
from tests.guest.stand_ins import CLASSES, GRID, KNOWN, PATCH, SIZE, ViT, picture

MEAN, STD, IMAGES = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3), 24


class TwoCrops:
    def __init__(self):
        crop = [transforms.Resize(36), transforms.RandomCrop(SIZE), transforms.ToTensor()]
        self.base_transform = transforms.Compose([*crop, transforms.Normalize(MEAN, STD)])

    def __call__(self, image):
        return [self.base_transform(image) for _ in range(2)]


class Birds:
    """One half of GCD's merged dataset."""

    def __init__(self, ids):
        self.uq_idxs = np.array(ids)
        self.data = SimpleNamespace(filepath=[f"{i % CLASSES}.Bird/photo {i}.jpg" for i in ids])


class Merged:
    def __init__(self, transform):
        ids = list(reversed(range(IMAGES)))
        self.labelled_dataset = Birds([i for i in ids if i % CLASSES < KNOWN])
        self.unlabelled_dataset = Birds([i for i in ids if i % CLASSES >= KNOWN])
        self.transform = transform

    def __len__(self):
        return IMAGES

    def __getitem__(self, row):
        index = [*self.labelled_dataset.uq_idxs, *self.unlabelled_dataset.uq_idxs][row]
        views = self.transform(Image.fromarray(picture(index)))
        return views, index % CLASSES, index, np.array([index % CLASSES < KNOWN])


def true_map(index):
    """Parts 1 and 2 are the halves of the pattern, and each image has a stray patch of its own."""
    grid = np.zeros((GRID, GRID), np.uint8)
    grid[1:5, 1:3], grid[1:5, 3:5] = 1, 2
    grid[5 + index // GRID, index % GRID] = 1
    return grid


def write_maps(folder, name):
    for index in range(IMAGES):
        path = folder / name.format(index=index, label=index % CLASSES)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(true_map(index) * 40).save(path)
    return folder


def step(maps, change=lambda first: first, wrap=WholeFirstView, **options):
    """The ids of the labelled images, what the ViT saw of them, and the patches in the loss."""
    torch.manual_seed(0)
    vit, loader = ViT(), DataLoader(Merged(wrap(TwoCrops())), IMAGES)
    partco, batch = PartCo(vit, loader, maps=maps, **options), next(iter(loader))
    seen, asked = change(batch[0][0]), []
    source = partco._mapper.source
    patch_tokens = source.patch_tokens
    source.patch_tokens = lambda rows, mask: asked.append(mask) or patch_tokens(rows, mask)
    vit(torch.cat([seen, batch[0][1]]))
    partco(batch)
    labelled = IMAGES // 2
    return batch[2][:labelled].tolist(), seen[:labelled], asked[0].view(-1, GRID, GRID)


def assert_on_the_object(ids, seen, masks):
    for index, view, mask in zip(ids, seen, masks):
        bright = view[0, ::PATCH, ::PATCH] > view[0].mean()
        across, down = not bright[:, 1].any(), not bright[1].any()
        expected = true_map(index)[:: -1 if down else 1, :: -1 if across else 1] > 0
        assert (mask.numpy() == expected).all()


def test_the_first_view_is_the_whole_image_either_way_round_and_the_second_is_the_hosts():
    image = Image.fromarray(picture(0)).resize((80, 50))
    resized = image.resize((SIZE, SIZE), Image.BICUBIC)
    whole = transforms.Normalize(MEAN, STD)(transforms.ToTensor()(resized))
    mirrored = []
    for seed in range(12):
        torch.manual_seed(seed)
        own = TwoCrops()(image)
        torch.manual_seed(seed)
        first, second = WholeFirstView(TwoCrops())(image)
        mirrored.append(torch.allclose(first, whole.flip(-1), atol=1e-4))
        assert mirrored[-1] or torch.allclose(first, whole, atol=1e-4)
        assert torch.equal(second, own[1])
    assert set(mirrored) == {True, False}


def test_stored_maps_face_as_the_cached_views_do():
    vit = ViT()
    loader = cache_tokens(vit, DataLoader(Merged(WholeFirstView(TwoCrops())), IMAGES))
    partco = PartCo(vit, loader, maps={index: true_map(index) for index in range(IMAGES)})
    batch, asked, source = next(iter(loader)), [], partco._mapper.source
    patch_tokens = source.patch_tokens
    source.patch_tokens = lambda rows, mask: asked.append(mask) or patch_tokens(rows, mask)
    features = vit(torch.cat(batch[0]))
    partco(batch)
    mirrored = []
    for index, found, mask in zip(batch[2].tolist(), features, asked[0]):
        pixels = transforms.Normalize(MEAN, STD)(transforms.ToTensor()(picture(index)))
        distances = (vit(torch.stack([pixels, pixels.flip(-1)])) - found).norm(dim=1)
        mirrored.append(bool(distances.argmin()))
        expected = true_map(index)[:, :: -1 if mirrored[-1] else 1] > 0
        assert (mask.view(GRID, GRID).numpy() == expected).all()
    assert set(mirrored) == {True, False}


def test_a_transform_of_one_view_gives_the_second():
    assert len(WholeFirstView(TwoCrops().base_transform)(Image.fromarray(picture(0)))) == 2


def test_a_hidden_normalisation_must_be_given():
    def own(image):
        return TwoCrops()(image)

    with pytest.raises(PartCoError, match="mean= and std="):
        WholeFirstView(own)
    first, _ = WholeFirstView(own, mean=[0] * 3, std=[1] * 3)(Image.new("RGB", (40, 40), "#333"))
    assert torch.allclose(first, torch.tensor(0.2), atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "cub/cub/{label}.Bird/photo {index}_label.png",
        "pets/first_order_labels/photo {index}_label_1.png",
        "cifar10/first_order_labels/img_{index}_class_{label}_label_1.png",
    ],
)
def test_the_authors_pngs_lie_on_the_object(tmp_path, name):
    write_maps(tmp_path, name)
    if "first_order" in name:
        write_maps(tmp_path, name.replace("first", "second").replace("_1.", "_2."))
    assert_on_the_object(*step(str(tmp_path)))


@pytest.mark.parametrize("kind", [np.stack, lambda maps: dict(enumerate(maps))])
def test_an_array_or_a_dict_serves_too(kind):
    assert_on_the_object(*step(kind([true_map(index) for index in range(IMAGES)])))


def flip_some(first, dim):
    return torch.where(torch.arange(IMAGES).view(-1, 1, 1, 1) % 3 == 0, first.flip(dim), first)


@pytest.mark.parametrize(
    "change",
    [
        lambda first: first.flip(-1),
        lambda first: first.copy_(first.flip(-1)),
        lambda first: flip_some(first, -1),
        lambda first: 0.8 * flip_some(first, -2) + 0.1,
    ],
)
def test_maps_follow_a_flip_in_the_step(change):
    assert_on_the_object(*step([true_map(index) for index in range(IMAGES)], change))


def test_maps_that_fit_no_longer_are_refused_or_sit_out():
    maps = [true_map(index) for index in range(IMAGES)]
    with pytest.raises(PartCoError, match="do not fit"):
        step(maps, lambda first: first.roll(6, dims=-1))
    with pytest.warns(PartCoWarning, match="sit out"):
        _, _, masks = step(maps, lambda first: torch.cat([first[:1].roll(6, dims=-2), first[1:]]))
    assert masks.flatten(1).any(dim=1).tolist() == [False] + [True] * 11


@pytest.mark.parametrize(
    ("maps", "options", "message"),
    [
        (np.ones((IMAGES, 8, 8)), {"wrap": lambda transform: transform}, "WholeFirstView"),
        (np.ones((IMAGES, 14, 14)), {}, "14x14 grid, but the ViT saw 8x8"),
        (np.ones((5, 8, 8)), {}, "no part map for the image with the id 20"),
        (np.zeros((IMAGES, 8, 8)), {}, "all background"),
        (np.ones((IMAGES, 8, 8)), {"read_batch": lambda b: (b[0], b[1], b[3])}, "batch's ids"),
        ("nowhere", {}, "no folder"),
    ],
)
def test_maps_that_cannot_be_right_are_refused(maps, options, message):
    with pytest.raises(PartCoError, match=message):
        step(maps, **options)


def test_a_missing_png_is_named(tmp_path):
    write_maps(tmp_path, "photo {index}_label.png")
    (tmp_path / "photo 7_label.png").unlink()
    with pytest.raises(PartCoError, match=r"no part map for 1\.Bird/photo 7\.jpg"):
        step(tmp_path)
