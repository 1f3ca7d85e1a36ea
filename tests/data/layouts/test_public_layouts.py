"""The layouts of public data sets, in miniature. Each is read without options."""

import io
import json
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from scipy.io import savemat

from tests.data.layouts.samples import expected, images, picture, read, table, write

LAYOUTS = {}


def layout(build):
    """`build` returns the examples as (path, label, split), and the other files."""
    LAYOUTS[build.__name__] = build
    return build


def examples(path, labels=("cat", "dog"), **folders):
    """Three images for each label and split. `path` may use {folder}, {label}, {k} (its number) and {n}."""
    cases = [(split, folder, k) for split, folder in (folders or {"train": ""}).items() for k in range(len(labels))]
    return [
        (path.format(folder=folder, label=labels[k], k=k, n=3 * number + n + 1), labels[k], split)
        for number, (split, folder, k) in enumerate(cases)
        for n in range(3)
    ]


def name(path):
    return path.rpartition("/")[2]


def stem(path):
    return name(path).rpartition(".")[0]


def of(rows, split):
    return [(path, label) for path, label, theirs in rows if theirs == split]


def matlab(**arrays):
    savemat(file := io.BytesIO(), arrays)
    return file.getvalue()


@layout
def kaggle_dogs_vs_cats():
    others = images("test1/1.jpg", "test1/2.jpg") | {"sampleSubmission.csv": "id,label\n1,0\n2,0\n"}
    return examples("train/{label}.{n}.jpg"), others


@layout
def kaggle_intel_scenes():
    rows = examples("{folder}/{folder}/{label}/{n}.jpg", train="seg_train", test="seg_test")
    return rows, images("seg_pred/seg_pred/3.jpg", "seg_pred/seg_pred/5.jpg")


@layout
def kaggle_chest_xray():
    rows = examples(
        "chest_xray/{folder}/{label}/IM-{n}.jpeg", ("NORMAL", "PNEUMONIA"), train="train", val="val", test="test"
    )
    copies = {f"chest_xray/{path}": picture(path) for path, _, _ in rows}
    return rows, copies | {"chest_xray/__MACOSX/chest_xray/train/NORMAL/._IM-1.jpeg": b"junk"}


@layout
def kaggle_ham10000():
    rows = [(f"HAM10000_images_part_{n % 2 + 1}/ISIC_002{n:04}.jpg", ["bkl", "nv"][n // 3], "train") for n in range(6)]
    lines = [(f"HAM_{n // 2}", stem(p), label, "histo", 80.0, "male", "scalp") for n, (p, label, _) in enumerate(rows)]
    pixels = table(",".join(f"pixel{n:04}" for n in range(784)) + ",label", [[n] * 785 for n in range(6)])
    header = "lesion_id,image_id,dx,dx_type,age,sex,localization"
    return rows, {"HAM10000_metadata.csv": table(header, lines), "hmnist_28_28_L.csv": pixels}


@layout
def kaggle_cassava():
    rows = examples("train_images/10000{n}.jpg", (0, 1, 2))
    return rows, images("test_images/2216849948.jpg") | {
        "train.csv": table("image_id,label", [(name(path), label) for path, label in of(rows, "train")]),
        "sample_submission.csv": "image_id,label\n2216849948.jpg,4\n",
        "label_num_to_disease_map.json": json.dumps({"0": "Blight", "1": "Streak", "2": "Healthy"}),
        "train_tfrecords/ld_train00-1338.tfrec": b"x",
    }


@layout
def kaggle_dog_breeds():
    rows = examples("train/00{n}bec.jpg", ("boston_bull", "dingo"))
    return rows, images("test/ff1.jpg", "test/ff2.jpg") | {
        "labels.csv": table("id,breed", [(stem(path), label) for path, label in of(rows, "train")]),
        "sample_submission.csv": "id,boston_bull,dingo\nff1,0.5,0.5\nff2,0.5,0.5\n",
    }


@layout
def kaggle_plant_pathology():
    kinds = "healthy", "multiple_diseases", "rust"
    rows = examples("images/Train_{n}.jpg", kinds)
    lines = [(stem(path), *(int(label == kind) for kind in kinds)) for path, label in of(rows, "train")]
    others = {"train.csv": table("image_id," + ",".join(kinds), lines), "test.csv": "image_id\nTest_0\nTest_1\n"}
    return rows, others | images("images/Test_0.jpg", "images/Test_1.jpg")


@layout
def kaggle_melanoma():
    rows = examples("jpeg/train/ISIC_{n}.jpg", (0, 1))
    lines = [(stem(p), f"IP_{stem(p)}", "male", 45.0, ["benign", "malignant"][k], k) for p, k in of(rows, "train")]
    return rows, images("jpeg/test/ISIC_90.jpg", "jpeg/test/ISIC_91.jpg") | {
        "train.csv": table("image_name,patient_id,sex,age_approx,benign_malignant,target", lines),
        "test.csv": "image_name,patient_id,sex,age_approx\nISIC_90,IP_1,male,70.0\nISIC_91,IP_2,female,40.0\n",
    }


@layout
def kaggle_state_farm():
    rows = examples("imgs/train/{label}/img_{n}.jpg", ("c0", "c1"))
    lines = [(f"p00{n % 2}", label, name(path)) for n, (path, label, _) in enumerate(rows)]
    others = {"driver_imgs_list.csv": table("subject,classname,img", lines)}
    return rows, others | images("imgs/test/img_90.jpg", "imgs/test/img_91.jpg")


@layout
def kaggle_butterflies():
    rows = examples("train/Image_{n}.jpg", ("ADONIS", "BROWN SIPROETA"))
    return rows, images("test/Image_1.jpg", "test/Image_2.jpg") | {
        "Training_set.csv": table("filename,label", [(name(path), label) for path, label in of(rows, "train")]),
        "Testing_set.csv": "filename\nImage_1.jpg\nImage_2.jpg\n",
    }


@layout
def kaggle_bird_species():
    kinds = "ABBOTTS BABBLER", "ZEBRA DOVE"
    rows = examples("{folder}/{label}/00{n}.jpg", kinds, train="train", val="valid", test="test")
    lines = [(kinds.index(label), path, label, path.partition("/")[0], label.lower()) for path, label, _ in rows]
    return rows, {"birds.csv": table("class id,filepaths,labels,data set,scientific name", lines)}


@layout
def kaggle_gtsrb():
    rows = examples("Train/{label}/0000{k}_{n}.png", (0, 1)) + examples("Test/0000{n}.png", (0, 1), test="")
    header = "Width,Height,Roi.X1,Roi.Y1,ClassId,Path"
    others = {
        f"{split.title()}.csv": table(header, [(27 + k, 26, 5, 5, k, path) for path, k in of(rows, split)])
        for split in ("train", "test")
    }
    meta = {"Meta.csv": "Path,ClassId,ShapeId,ColorId,SignId\nMeta/0.png,0,1,0,3.29\nMeta/1.png,1,1,0,3.29\n"}
    return rows, others | meta | images("Meta/0.png", "Meta/1.png")


@layout
def kaggle_fruits():
    rows = examples(
        "fruits-360/{folder}/{label}/{n}_100.jpg", ("Apple Red 1", "Apple Red 2"), train="Training", test="Test"
    )
    return rows, images("fruits-360/test-multiple_fruits/a.jpg", "fruits-360/test-multiple_fruits/b.jpg")


@layout
def roboflow_folders():
    rows = examples("{folder}/{label}/x{n}_jpg.rf.ab.jpg", train="train", val="valid", test="test")
    return rows, {"README.dataset.txt": "# Pets > v1\nLicense: CC BY 4.0\n", "README.roboflow.txt": "It has 18 images."}


@layout
def roboflow_tables():
    folders = {"train": "train", "val": "valid", "test": "test"}
    rows = examples("{folder}/x{n}_jpg.rf.ab.jpg", **folders)
    return rows, {
        f"{folder}/_classes.csv": table(
            "filename,cat,dog", [(name(p), int(k == "cat"), int(k == "dog")) for p, k in of(rows, split)], ", "
        )
        for split, folder in folders.items()
    }


@layout
def hugging_face_metadata():
    rows = examples("{folder}/000{n}.png", train="train", test="test")
    records = [json.dumps({"file_name": name(path), "label": label}) for path, label in of(rows, "test")]
    listed = table("file_name,label", [(name(path), label) for path, label in of(rows, "train")])
    return rows, {"train/metadata.csv": listed, "test/metadata.jsonl": "\n".join(records), "README.md": "---"}


@layout
def fastai_imagenette():
    kinds = "n01440764", "n02102040"
    rows = examples("{folder}/{label}/ILSVRC2012_{n}.JPEG", kinds, train="train", val="val")
    lines = [(path, label, label, kinds[n % 2], split == "val") for n, (path, label, split) in enumerate(rows)]
    return rows, {"noisy_imagenette.csv": table("path,noisy_labels_0,noisy_labels_1,noisy_labels_50,is_valid", lines)}


@layout
def fastai_mnist_sample():
    rows = examples("{folder}/{label}/{n}.png", ("3", "7"), train="train", val="valid")
    return rows, {"labels.csv": table("name,label", [(path, int(label == "7")) for path, label, _ in rows])}


@layout
def oxford_pets():
    rows = examples("images/{label}_{n}.jpg", ("Abyssinian", "great_pyrenees"), train="", test="")
    lines = {split: "".join(f"{stem(path)} 1 1 1\n" for path, _ in of(rows, split)) for split in ("train", "test")}
    others = {"annotations/trainval.txt": lines["train"], "annotations/test.txt": lines["test"]}
    others |= {"annotations/list.txt": "#Image CLASS-ID SPECIES BREED ID\n" + "".join(lines.values())}
    return rows, others | images(*(f"annotations/trimaps/{stem(path)}.png" for path, _, _ in rows))


@layout
def oxford_flowers():
    rows = examples("jpg/image_{n:05}.jpg", (0, 1), train="", val="", test="")
    numbers = {split: [int(stem(path)[6:]) for path, _ in of(rows, split)] for split in ("train", "val", "test")}
    sets = matlab(trnid=numbers["train"], valid=numbers["val"], tstid=numbers["test"])
    return rows, {"imagelabels.mat": matlab(labels=[label + 1 for _, label, _ in rows]), "setid.mat": sets}


@layout
def caltech_birds():
    rows = examples("CUB_200_2011/images/{label}/Bird_{n}.jpg", ("001.Albatross", "002.Auklet"), train="", test="")
    columns = {
        "images": [path.split("/", 2)[2] for path, _, _ in rows],
        "image_class_labels": [int(label[:3]) for _, label, _ in rows],
        "train_test_split": [int(split == "train") for _, _, split in rows],
    }
    return rows, {f"CUB_200_2011/{key}.txt": table("", enumerate(cells, 1), " ") for key, cells in columns.items()}


@layout
def caltech_101():
    rows = [(f"101_ObjectCategories/{k}/image_000{n}.jpg", k, "train") for k in ("ant", "bass") for n in (1, 2)]
    return rows, {"Annotations/ant/annotation_0001.mat": b"x"}


@layout
def stanford_dogs():
    rows = examples("Images/{label}/n0_{n}.jpg", ("n02085620-Chihuahua", "n02085782-spaniel"), train="", test="")
    return rows, {
        f"{split}_list.mat": matlab(file_list=np.array([path[7:] for path, _ in of(rows, split)], object))
        for split in ("train", "test")
    }


@layout
def textures():
    rows = examples("dtd/images/{label}/{label}_{n}.jpg", ("banded", "dotted"), train="", val="", test="")
    lists = {split: table("", [[path[11:]] for path, _ in of(rows, split)]) for split in ("train", "val", "test")}
    others = {f"dtd/labels/{split}1.txt": text for split, text in lists.items()}
    return rows, others | {"dtd/labels/train2.txt": lists["test"], "dtd/labels/labels_joint_anno.txt": "a b c\n"}


@layout
def aircraft():
    rows = examples("data/images/00{n}.jpg", ("707-320", "Falcon_900"), train="", val="", test="")
    return rows, {
        f"data/images_variant_{split}.txt": "".join(f"{stem(p)} {k.replace('_', ' ')}\n" for p, k in of(rows, split))
        for split in ("train", "val", "test")
    }


@layout
def food_101():
    rows = examples("food-101/images/{label}/10{n}.jpg", ("apple_pie", "waffles"), train="", test="")
    others = {"food-101/meta/classes.txt": "apple_pie\nwaffles\n", "food-101/meta/labels.txt": "Apple pie\nWaffles\n"}
    for split in ("train", "test"):
        keys = [f"{label}/{stem(path)}" for path, label in of(rows, split)]
        others[f"food-101/meta/{split}.txt"] = "\n".join(keys)
        others[f"food-101/meta/{split}.json"] = json.dumps({"apple_pie": keys[:3], "waffles": keys[3:]})
    return rows, others


@layout
def tiny_imagenet():
    kinds = "n01443537", "n01629819"
    rows = examples("train/{label}/images/{label}_{n}.JPEG", kinds) + examples("val/images/val_{n}.JPEG", kinds, val="")
    others = {"wnids.txt": "\n".join(kinds), "words.txt": "n01443537\tgoldfish, Carassius\nn01629819\tsalamander\n"}
    lines = [(name(path), label, n, 32 - n, 44 + n % 2, 62) for n, (path, label) in enumerate(of(rows, "val"))]
    others["val/val_annotations.txt"] = table("", lines, "\t")
    for kind in kinds:
        boxes = [(name(path), 0, 10, 63, 58) for path, label in of(rows, "train") if label == kind]
        others[f"train/{kind}/{kind}_boxes.txt"] = table("", boxes, "\t")
    return rows, others | images("test/images/test_0.JPEG", "test/images/test_1.JPEG")


@layout
def mit_indoor():
    rows = examples("Images/{label}/room{n}.jpg", ("bakery", "kitchen"), train="", test="")
    lists = {f"{s.title()}Images.txt": "\n".join(path[7:] for path, _ in of(rows, s)) for s in ("train", "test")}
    return rows, lists | images("Images/bakery/in_neither_list.jpg")


@layout
def caffe_lists():
    rows = examples("images/{n}.jpg", (0, 1), train="", val="")
    return rows, {f"{split}.txt": table("", of(rows, split), " ") for split in ("train", "val")}


@layout
def eurosat():
    rows = examples("EuroSAT/{label}/{label}_{n}.jpg", ("Forest", "River"), train="", val="", test="")
    files = {"train": "train", "val": "validation", "test": "test"}
    lines = {s: [(n, path[8:], int(k == "River"), k) for n, (path, k) in enumerate(of(rows, s))] for s in files}
    others = {f"EuroSAT/{file}.csv": table(",Filename,Label,ClassName", lines[s]) for s, file in files.items()}
    return rows, others | {"EuroSAT/label_map.json": '{"Forest": 0, "River": 1}'}


@pytest.mark.parametrize("key", LAYOUTS)
def test_it_is_read_without_options(key, tmp_path):
    rows, others = LAYOUTS[key]()
    assert read(write(tmp_path, images(*(path for path, _, _ in rows)) | others)) == expected(rows)


@pytest.mark.parametrize("key", ["roboflow_tables", "kaggle_dogs_vs_cats", "food_101"])
def test_it_is_read_from_its_archive(key, tmp_path):
    rows, others = LAYOUTS[key]()
    with zipfile.ZipFile(tmp_path / "download (1).zip", "w") as archive:
        for path, content in (images(*(path for path, _, _ in rows)) | others).items():
            archive.writestr(path, content or picture(path))
    assert read(tmp_path / "download (1).zip") == read(tmp_path) == expected(rows)


def test_hugging_face_parquet(tmp_path):
    rows = examples("{n}.jpg", train="", val="", test="")
    about = {"info": {"features": {"image": {"_type": "Image"}, "labels": {"names": ["dog", "cat"]}}}}
    (tmp_path / "data").mkdir()
    for split, file in ("train", "train"), ("val", "validation"), ("test", "test"):
        records = [
            {"image_file_path": f"/home/x/{p}", "image": {"bytes": picture(p), "path": p}, "labels": int(k == "cat")}
            for p, k in of(rows, split)
        ]
        for number, part in enumerate((records[:4], records[4:])):
            shard = pa.Table.from_pylist(part, metadata={"huggingface": json.dumps(about)})
            pyarrow.parquet.write_table(shard, tmp_path / f"data/{file}-0000{number}-of-00002.parquet")
    assert read(tmp_path) == expected(rows)
