//! `gpuckpt keeper`, and the commands that talk to one.

use crate::{
    Output,
    arguments::{KeeperArguments, KeeperCommand},
    images, render,
    service::{become_a_service, runtime_folder},
};
use gpuckpt_keeper::{Booking, KeeperEndpoint, Status};
use gpuckpt_protocol::{
    Failure,
    units::{Bytes, plain},
};
use serde_json::json;
use std::path::{Path, PathBuf};

pub fn execute(KeeperArguments { budget, command }: KeeperArguments) -> Result<Output, Failure> {
    let status = match command {
        None => serve(budget),
        Some(KeeperCommand::Status) => own_endpoint().and_then(|place| place.status()),
        Some(KeeperCommand::Stage { path }) => stage(&path, images::files(&path)?),
        Some(KeeperCommand::Unstage { path }) => {
            let files = images::files(&path).unwrap_or_default();
            let booked = files.first().and_then(|file| Booking::read(file).ok());
            booked
                .map_or_else(own_endpoint, |booking| Ok(booking.place))
                .and_then(|it| it.unstage(&path))
        }
    };
    let status = status.map_err(Failure::refusal)?;
    Ok(Output { text: describe(&status), json: json!(status) })
}

/// That of the calling user's keeper.
pub fn own_endpoint() -> Result<KeeperEndpoint, String> {
    runtime_folder().map(|folder| KeeperEndpoint::own(&folder))
}

fn serve(budget: Option<u64>) -> Result<Status, String> {
    become_a_service()?;
    match gpuckpt_keeper::serve(&own_endpoint()?, budget)? {}
}

/// The keeper is the one that the images' processes will ask.
fn stage(path: &Path, files: Vec<PathBuf>) -> Result<Status, String> {
    let staged = || {
        path.metadata().map_err(|error| error.to_string())?;
        let mut place = None;
        let mut with_gpu = |file: PathBuf| {
            let booking = Booking::read(&file)?;
            place.get_or_insert(booking.place);
            Ok((file, booking.order.gpu))
        };
        let files = files.into_iter().map(&mut with_gpu).collect::<Result<_, String>>()?;
        place.map_or_else(own_endpoint, Ok)?.stage(files)
    };
    staged().map_err(|why| format!("cannot stage {path:?}: {why}"))
}

fn describe(status: &Status) -> String {
    let [staged, budget] = [status.staged_bytes(), status.budget_bytes].map(Bytes);
    let mut rows = vec![("pid", status.pid.to_string())];
    rows.extend(
        status.gpus.iter().map(|gpu| ("GPU", format!("{} of {}", Bytes(gpu.bytes), gpu.uuid))),
    );
    rows.push(("staged", format!("{staged} of {budget}")));
    for image in &status.images {
        let whose = match &image.file {
            Some(file) => plain(&file.display().to_string()),
            None => format!("process {}", image.pid.unwrap_or_default()),
        };
        let (size, pinned) = (Bytes(image.bytes), Bytes(image.pinned_bytes));
        rows.push(("image", format!("{size}, {pinned} pinned: {whose}")));
    }
    render::table(&rows)
}
