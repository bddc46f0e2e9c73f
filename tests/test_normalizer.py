"""`Normalizer`, `normalize(image)` and a called `StainJitter`, alone and as transforms."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import stainops
from stainops.errors import RejectedError, SetupError
from stainops.slides import single_image
from stainops.stains.metrics import colour_distance, lab
from stainops.synthetic import CENTRES, render, tissue
from tests.support.archives import field
from tests.support.encoders import import_timm

IMAGE, TARGET = field("centre-b")[:224, :224], field("centre-c")[:224, :224]
GLASS = np.full((64, 64, 3), (232, 230, 236), np.uint8)


def test_an_image_is_normalised_by_its_own_profile():
    expected = stainops.normalize(IMAGE, stainops.fit(IMAGE))
    assert np.array_equal(stainops.normalize(IMAGE), expected)
    batch = stainops.Normalizer()(np.stack([IMAGE, TARGET]))
    assert np.array_equal(batch, [expected, stainops.normalize(TARGET)])
    assert colour_distance(*map(lab, batch)) < 0.5 * colour_distance(lab(IMAGE), lab(TARGET))


def test_the_target_the_options_and_the_profile_are_used_and_survive_a_pickle(tmp_path):
    source, target = stainops.fit(IMAGE, "macenko"), stainops.fit(TARGET, "macenko")
    (tmp_path / "target.json").write_text(target.model_dump_json())
    Image.fromarray(TARGET).save(tmp_path / "target.png")
    for way in (TARGET, target, tmp_path / "target.json", tmp_path / "target.png"):
        normalizer = pickle.loads(pickle.dumps(stainops.Normalizer("macenko", match="p99").fit(way)))
        assert normalizer.reference == target
    assert np.array_equal(normalizer(IMAGE), stainops.normalize(IMAGE, source, target, match="p99"))
    by_profile = normalizer.transform(GLASS, source)
    assert np.array_equal(by_profile, stainops.normalize(GLASS, source, target, match="p99"))
    assert repr(normalizer) == "Normalizer(method='macenko', match='p99', reference=<a profile>)"


def test_a_wrong_option_or_target_is_refused_at_once():
    for options in ({"match": "best"}, {"reference": "vivid"}, {"metod": "scan"}, {"mpp": 0}):
        with pytest.raises(SetupError):
            stainops.Normalizer(**options)
    with pytest.raises(RejectedError, match="blank"):
        stainops.Normalizer().fit(GLASS)


@given(
    height=st.sampled_from([1, 2, 3, 7, 16, 33, 70]),
    width=st.sampled_from([1, 2, 5, 16, 70]),
    colour=st.sampled_from([(0, 0, 0), (255, 255, 255), (20, 120, 60), (200, 30, 40), (150, 80, 160)]),
    noise=st.sampled_from([0, 3, 200]),
    tissue_share=st.sampled_from([0, 0.1, 0.5, 1]),
)
@pytest.mark.filterwarnings("error")
def test_no_tile_raises_or_warns(height, width, colour, noise, tissue_share):
    tile = np.random.default_rng(0).normal(colour, noise, (height, width, 3)).clip(0, 255).astype(np.uint8)
    rows = round(tissue_share * height)
    tile[:rows] = IMAGE[:rows, :width]
    assert stainops.StainJitter()(stainops.normalize(tile)).shape == tile.shape


def test_glass_turns_white_and_ink_stays_with_one_warning_in_all(caplog):
    single_image._explain_once.cache_clear()
    ink = np.full_like(GLASS, (20, 120, 60))
    glass, green, black = stainops.normalize([GLASS, ink, 0 * ink])
    assert (glass == 255).all()
    assert np.array_equal(green, ink)
    assert black.max() <= 1
    assert len(caplog.records) == 1
    assert "profile of their slide" in caplog.text


@pytest.mark.parametrize("centre", CENTRES)
def test_stroma_gets_no_nuclei(centre):
    """Its fibres hold some haematoxylin, which a plain fit takes for nuclei."""
    eosin = tissue(224, 224, seed=1, glass=False)[..., 1]
    haematoxylin = 0.05 + 0.1 * eosin[::-1] / eosin.max()
    tile = render(np.dstack([haematoxylin, eosin]), CENTRES[centre])
    assert np.percentile(stainops.normalize(tile)[..., 0], 1) > np.percentile(tile[..., 0], 1) - 10


@pytest.mark.parametrize("size", [(256, 256), (257, 257), (299, 299), (400, 200)])
def test_the_nuclei_of_a_field_of_unknown_scale_are_not_taken_for_pen(size, tmp_path, caplog):
    """They are bluer than this centre's red stroma, and as large as dots of ink on a thumbnail."""
    whole = field("centre-b", seed=4, size=(400, 400))
    image = whole[: size[1], : size[0]]
    expected = stainops.normalize(image, stainops.fit(whole, mpp=0.5)).astype(int)
    assert abs(stainops.normalize(image) - expected).mean() < 0.25 * abs(image - expected).mean()
    Image.fromarray(image).save(tmp_path / "field.png")
    haematoxylin = stainops.fit(tmp_path / "field.png").matrix[:, 0]
    assert haematoxylin @ CENTRES["centre-b"].matrix[:, 0] > np.cos(np.radians(8))
    assert not caplog.records


@pytest.mark.slow
def test_real_tiles_seldom_get_nuclei_that_their_slides_profile_does_not_show(data):
    with Image.open(data / "pigment/he_carbon.jpg") as image:
        rgb = np.array(image)
    profile, rng = stainops.fit(rgb), np.random.default_rng(0)
    corners = rng.integers(0, np.array(rgb.shape[:2]) - 224, (40, 2))
    tiles = np.stack([rgb[y : y + 224, x : x + 224] for y, x in corners])
    truth = stainops.normalize(tiles, profile)[..., 0].astype(int)

    def invented(normalized):
        red = np.asarray(normalized)[..., 0]
        return np.mean((red < 150) & (red < truth - 30))

    plain = [stainops.normalize(tile, stainops.fit(tile, accept=True)) for tile in tiles]
    assert invented(stainops.normalize(tiles)) < 0.5 * invented(plain)


def test_a_called_jitter_mixes_the_stains_by_its_matrix():
    jitter, reference = stainops.StainJitter(), stainops.Normalizer().reference
    image = stainops.normalize(IMAGE)
    found = jitter(image, np.random.default_rng(3))
    expected = stainops.separate(image, reference) @ jitter.matrix(np.random.default_rng(3)).T
    assert np.median(abs(stainops.separate(found, reference) - expected)) < 0.004
    first, second = jitter(np.stack([image, image]))
    assert not np.array_equal(first, second)
    assert (jitter(np.full_like(GLASS, 255)) == 255).all()


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_both_are_transforms_whose_draws_differ_by_worker_and_epoch_and_follow_the_seed(context, tmp_path):
    torch = pytest.importorskip("torch")
    normalizer, jitter = stainops.Normalizer().fit(TARGET), stainops.StainJitter()
    if context == "fork":
        import_timm()
        from torchvision import datasets, transforms

        (tmp_path / "class").mkdir()
        for name in "abcd":
            Image.fromarray(IMAGE).save(tmp_path / f"class/{name}.png")
        steps = transforms.Compose([normalizer, transforms.ToTensor(), jitter])
        options = {"dataset": datasets.ImageFolder(tmp_path, steps), "collate_fn": None}
    else:  # A new process cannot import this torchvision.
        options = {"dataset": [(normalizer(IMAGE), 0)] * 4, "collate_fn": jitter, "persistent_workers": True}
    loader = torch.utils.data.DataLoader(
        **options, batch_size=None, num_workers=2, multiprocessing_context=context
    )

    def epochs():
        torch.manual_seed(0)
        return [np.asarray(image).tobytes() for _ in range(2) for image, _ in loader]

    assert len(set(drawn := epochs())) == 8
    assert context == "spawn" or epochs() == drawn
