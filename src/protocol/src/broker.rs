//! What `gpuckpt run` in an unprivileged container says to the daemon's broker, after a
//! [`Call::Snapshots`](crate::daemon::Call::Snapshots). Each [`Ask`] gets one [`Answer`].
//!
//! ```text
//! a restore    Name > History > Open > Fetch > Inherit... > Restore
//! a snapshot   Name > Stage > Dump > Store
//! ```
//!
//! The broker runs CRIU and uses the repository. The caller does all else with its own rights.

use crate::Failure;
use serde::{Deserialize, Serialize};

/// What the broker is asked. Every pid is one of the container's.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub enum Ask {
    /// Say whether the caller can be served, and in which scope.
    Scope,
    /// The later asks are about the snapshots with this name, in the caller's scope.
    Name {
        /// The name.
        name: String,
        /// The repository that the caller means, unless it is content with the daemon's.
        repo: Option<String>,
    },
    /// List them.
    History {
        /// Whether the cache's own list will not do when the repository does not answer.
        is_strict: bool,
    },
    /// Lend one as a read-only folder, with the small files that tell whether it fits.
    Open {
        /// Its id.
        id: String,
    },
    /// Bring its other files too.
    Fetch {
        /// Whether to check those that the cache has already against the repository's hashes.
        repair: bool,
    },
    /// Give the restored tree the descriptor that comes with this, in the place of one of its files.
    Inherit {
        /// CRIU's name for that file.
        name: String,
    },
    /// Restore it. The descriptor that comes with this gets the root's exit code, as one byte.
    Restore,
    /// Lend an empty folder for a new snapshot.
    Stage {
        /// The most memory that the snapshot may take.
        bytes: u64,
    },
    /// Dump a tree and leave it stopped. Copies of CRIU's small images are then in that folder. The descriptor
    /// that comes with this stays open until CRIU has ended, which can be after the broker has.
    Dump(Dump),
    /// Add the snapshot to the repository.
    Store {
        /// How many of its lineage to keep.
        keep: Option<usize>,
    },
}

/// What to dump.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dump {
    /// The top of the tree.
    pub root: u32,
    /// Whether its TCP connections are saved.
    pub saves_tcp: bool,
    /// CRIU's names for the standard streams that lead out of the container.
    pub externals: Vec<String>,
}

/// What the broker says.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// The ask has been carried out. After `Open` and `Stage`, a descriptor of the folder comes with it.
    Done(()),
    /// The answer to [`Ask::Scope`].
    Scope(String),
    /// Each snapshot's id and date, the oldest first.
    History(Vec<(String, String)>),
    /// How many chunks a fetch has written.
    Fetched(u64),
    /// A snapshot is in the repository.
    Stored {
        /// Its id.
        id: String,
        /// Its size.
        bytes: u64,
        /// What the repository did not have yet.
        new_bytes: u64,
    },
    /// The ask has failed.
    Failed {
        /// Why.
        failure: Failure,
        /// Whether the repository has lost a chunk of the snapshot.
        is_damaged: bool,
    },
}
