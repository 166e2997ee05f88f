//! `gpuckpt image`, which needs no GPU.

use crate::Output;
use gpuckpt_image::{Contents, EXTENSION, Form, Reader, VERSION};
use gpuckpt_protocol::{
    Failure,
    units::{Bytes, plain},
};
use gpuckpt_snapshot::Folder;
use serde_json::json;
use std::{
    fs,
    path::{Path, PathBuf},
};

/// Describes the images at `path`. With `verify`, it first reads every byte.
pub fn describe(path: &Path, verify: bool) -> Result<Output, Failure> {
    let one = |file: &PathBuf| {
        let read = Reader::open(file).and_then(|reader| {
            verify.then(|| reader.verify()).transpose().map(|_| reader.contents)
        });
        let contents = read.map_err(|defect| Failure::refusal(format!("{file:?}: {defect}")))?;
        Ok(entry(file, &contents, verify))
    };
    let all = files(path)?.iter().map(one).collect::<Result<Vec<_>, Failure>>()?;
    let snapshot =
        Some(Folder(path.into())).filter(|_| verify && path.join(Folder::MANIFEST).exists());
    let others = snapshot.as_ref().map(verify_snapshot).transpose()?;
    let text = Vec::from_iter(all.iter().map(|output| &*output.text).chain(others.as_deref()))
        .join("\n\n");
    Ok(Output { text, json: all.into_iter().map(|output| output.json).collect() })
}

fn verify_snapshot(folder: &Folder) -> Result<String, Failure> {
    Ok(match gpuckpt_snapshot::verify(folder, &folder.read()?)? {
        0 => "CRIU's files are not checked, since an earlier release took this snapshot without checksums".into(),
        count => format!("all {count} files of the snapshot are as they were written"),
    })
}

/// The file itself, or the images in a folder or a snapshot.
pub fn files(path: &Path) -> Result<Vec<PathBuf>, Failure> {
    let Ok(entries) = fs::read_dir(path) else { return Ok(vec![path.into()]) };
    let in_snapshot = fs::read_dir(Folder(path.into()).gpu()).into_iter().flatten();
    let all = entries.chain(in_snapshot).flatten().map(|entry| entry.path());
    let mut files =
        Vec::from_iter(all.filter(|file| file.extension().is_some_and(|end| end == EXTENSION)));
    files.sort();
    let none =
        || Failure::refusal(format!("{path:?} has no *.{EXTENSION} file that this user can see"));
    Some(files).filter(|files| !files.is_empty()).ok_or_else(none)
}

fn entry(file: &Path, contents: &Contents, verified: bool) -> Output {
    let Contents { origin, index, .. } = contents;
    let bytes_of = |is_meant: fn(&Form) -> bool| {
        (index.tiles.iter().filter(|tile| is_meant(&tile.form)).count() * index.tile_size) as u64
    };
    let (raw, size) = (index.raw_bytes() as u64, contents.file_bytes());
    let filled = bytes_of(|form| matches!(form, Form::Filled(_)));
    let coded = bytes_of(|form| matches!(form, Form::Coded(_)));
    let json = json!({
        "file": file.display().to_string(),
        "version": VERSION,
        "id": format!("{:032x}", u128::from_be_bytes(origin.id)),
        "created": origin.created,
        "pid": origin.pid,
        "device": origin.device,
        "bytes": raw,
        "filled_bytes": filled,
        "coded_bytes": coded,
        "file_bytes": size,
        "verified": verified,
    });
    let [raw, filled, coded, size] = [raw, filled, coded, size].map(Bytes);
    let rows = [
        ("file", plain(&file.display().to_string())),
        ("of", format!("process {}, device {}", origin.pid, origin.device)),
        ("GPU memory", format!("{raw}, of which {filled} are filled and {coded} coded")),
        ("size", format!("{size} in format version {VERSION}")),
        ("checked", if verified { "every byte" } else { "the header and the index" }.into()),
    ];
    Output { text: crate::render::table(&rows), json }
}
