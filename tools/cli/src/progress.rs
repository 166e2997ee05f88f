//! The progress bar, which shows only on a terminal.

use gpuckpt_control::{Client, ClientError, Request, Status};
use indicatif::{ProgressBar, ProgressStyle};

const TEMPLATE: &str = "{msg:18} {wide_bar} {binary_bytes}/{binary_total_bytes}";

/// Has the process carry out `request`, and shows how far it has come.
pub fn command(client: &Client, request: Request) -> Result<Status, ClientError> {
    let style =
        ProgressStyle::with_template(TEMPLATE).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = ProgressBar::new(0).with_style(style);
    let result = client.command(request, || {
        if !bar.is_hidden()
            && let Ok(Status { phase: Some(phase), tracked_bytes, copied_bytes, .. }) =
                client.status()
        {
            bar.set_length(tracked_bytes);
            bar.set_position(copied_bytes);
            bar.set_message(phase);
        }
    });
    bar.finish_and_clear();
    result
}
