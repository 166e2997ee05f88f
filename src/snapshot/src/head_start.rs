//! Has the keeper upload the images that it has staged, while CRIU works.

use gpuckpt_keeper::{Booking, Prepared};
use std::path::PathBuf;

/// Starts what uploads it can. Also returns the images that no keeper has begun on.
pub(crate) fn begin(
    images: &[PathBuf],
    device_map: &[[String; 2]],
) -> (Vec<Prepared>, Vec<PathBuf>) {
    let book = |image: &PathBuf| {
        let mut booking = Booking::read(image).ok()?;
        if let Some([_, new]) = device_map.iter().find(|[old, _]| *old == booking.order.gpu) {
            booking.order.gpu = new.clone();
        }
        Some(booking)
    };
    let bookings = Vec::from_iter(images.iter().map(book));
    let prepare = |Booking { place, order, .. }: &Booking| {
        let on_the_same_gpu =
            bookings.iter().flatten().filter(|other| other.order.gpu == order.gpu);
        place.prepare(order.clone(), on_the_same_gpu.map(|other| other.restore_bytes).sum()).ok()
    };
    let (mut prepared, mut others) = (Vec::new(), Vec::new());
    for (image, booking) in images.iter().zip(&bookings) {
        match booking.as_ref().and_then(prepare) {
            Some(upload) => prepared.push(upload),
            None => others.push(image.clone()),
        }
    }
    (prepared, others)
}
