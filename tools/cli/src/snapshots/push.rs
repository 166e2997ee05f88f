//! `gpuckpt push`.

use super::cannot;
use crate::{Output, progress};
use gpuckpt_protocol::{
    Failure,
    units::{Bytes, plain},
};
use gpuckpt_snapshot::Folder;
use serde_json::json;
use std::{path::PathBuf, time::Instant};

pub fn run(folder: PathBuf, url: &str) -> Result<Output, Failure> {
    let (start, snapshot) = (Instant::now(), Folder(folder.clone()));
    let manifest = snapshot.read()?;
    snapshot.check_has_no_links(&manifest)?;
    gpuckpt_snapshot::verify(&snapshot, &manifest)?;
    let id = manifest.id;
    let bytes = progress::show_bytes("pushing", |progress| {
        gpuckpt_objects::push(&folder, &id, url, progress)
    })
    .map_err(cannot(format!("push to {url}")))?;
    let seconds = start.elapsed().as_secs_f64();
    Ok(Output {
        text: format!("pushed {} to {} in {seconds:.3} s", Bytes(bytes), plain(url)),
        json: json!({ "id": id, "url": url, "bytes": bytes, "seconds": seconds }),
    })
}
