//! `gpuckpt cdi`: writes a spec of the Container Device Interface, which brings gpuckpt into any image.
//!
//! The spec names a copy of the installation. An upgrade makes another copy, so a running container keeps its own.

use super::{
    CdiArguments,
    hook::{self, LIBEXEC},
};
use crate::{Output, installation, service, values::cdi_name};
use anyhow::{Context, Result, anyhow};
use gpuckpt_host::{OpenFolder, locks::make_runtime_folder};
use gpuckpt_protocol::units::plain;
use gpuckpt_repo::short_hash;
use gpuckpt_snapshot::container::SCOPE_MOUNT;
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    fs::{self, Permissions},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

pub const KIND: &str = "gpuckpt.io/runtime";
/// The device that also turns sharing on.
pub const SHARE: &str = "share";
/// Where a container has the command and the runtime folder.
const COMMAND: &str = "/usr/local/bin/gpuckpt";
const RUNTIME_FOLDER: &str = "/run/gpuckpt";
/// The library adds its value to `PYTHONPATH`. The spec could only replace the image's own.
pub const PYTHON_VARIABLE: &str = "_GPUCKPT_PYTHON";

pub fn run(CdiArguments { output, dir, scope }: CdiArguments) -> Result<Output> {
    anyhow::ensure!(
        output.extension().is_some_and(|it| it == "json" || it == "yaml"),
        "a runtime reads {output:?} only if its name ends in .json or .yaml"
    );
    let remedy = "run as root, or name another place with";
    let copy = copy_installation(&dir)
        .with_context(|| format!("cannot copy gpuckpt to {dir:?} ({remedy} --dir)"))?;
    let runtime = service::runtime_folder().map_err(anyhow::Error::msg)?;
    let protected = make_runtime_folder(&runtime)
        .and_then(|_| gpuckpt_control::daemon::make_protected_folder(&runtime))
        .with_context(|| format!("cannot use {runtime:?}"))?;
    let variable = format!("GPUCKPT_RUNTIME_DIR={RUNTIME_FOLDER}");
    let mut devices = BTreeMap::from([
        ("library".to_owned(), json!({ "env": [variable] })),
        (SHARE.into(), json!({ "env": [variable, "GPUCKPT_SHARE=1"] })),
    ]);
    // The spec is gone after a boot, and the scopes' folders are not.
    let earlier = fs::read_dir(dir.join("scopes")).into_iter().flatten().flatten();
    let earlier = earlier.filter_map(|it| cdi_name(it.file_name().to_str()?).ok());
    for name in BTreeSet::from_iter(earlier.chain(scope)) {
        let folder = dir.join("scopes").join(&name);
        OpenFolder::create(&folder, 0o755).with_context(|| format!("cannot make {folder:?}"))?;
        let edits = json!({ "env": [variable], "mounts": [mount(&folder, SCOPE_MOUNT, "ro")] });
        devices.insert(format!("scope-{name}"), edits);
    }
    let inner = Path::new(RUNTIME_FOLDER).join(protected.file_name().unwrap_or_default());
    let spec = json!({
        "cdiVersion": "0.5.0",
        "kind": KIND,
        "devices": Vec::from_iter(devices.iter().map(|(name, edits)| json!({ "name": name, "containerEdits": edits }))),
        "containerEdits": {
            "env": [format!("{PYTHON_VARIABLE}={LIBEXEC}/python")],
            "mounts": [
                mount(&copy.join("bin/gpuckpt"), COMMAND, "ro"),
                mount(&copy.join("libexec/gpuckpt"), LIBEXEC, "ro"),
                mount(&runtime, RUNTIME_FOLDER, "rw"),
                mount(&protected, inner, "ro"),
            ],
            "hooks": [{
                "hookName": "createContainer",
                "path": copy.join("bin/gpuckpt"),
                "args": ["gpuckpt", hook::COMMAND],
            }],
        },
    });
    write_spec(&output, &spec)
        .with_context(|| format!("cannot write {output:?} ({remedy} --output)"))?;
    let names = Vec::from_iter(devices.keys().map(|name| format!("{KIND}={name}")));
    let text = plain(&format!("wrote {}, with the devices {}", output.display(), names.join(", ")));
    Ok(Output { text, json: json!({ "file": output, "devices": names, "copy": copy }) })
}

fn mount(from: &Path, to: impl AsRef<Path>, mode: &str) -> Value {
    json!({ "hostPath": from, "containerPath": to.as_ref(), "options": ["bind", "nosuid", "nodev", mode] })
}

/// The runtime may read it at any moment.
fn write_spec(output: &Path, spec: &Value) -> Result<()> {
    let folder = output.parent().unwrap_or(output);
    OpenFolder::create(folder, 0o755)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(file, "{spec:#}")?;
    file.as_file().set_permissions(Permissions::from_mode(0o644))?;
    Ok(file.persist(output).map(drop)?)
}

/// Returns the copy's folder, which is named after its contents.
fn copy_installation(dir: &Path) -> Result<PathBuf> {
    // The runtime runs the hook from there, as root.
    if let Some((writer, path)) = OpenFolder::create(dir, 0o755)?.changeable {
        return Err(anyhow!(writer.describe(&path)));
    }
    let [library, python] = [installation::library(), installation::python_packages()]
        .map(|it| it.map_err(anyhow::Error::msg));
    let mut files = BTreeMap::from([
        (PathBuf::from("bin/gpuckpt"), fs::read(env::current_exe()?)?),
        ("libexec/gpuckpt/libgpuckpt.so".into(), fs::read(library?)?),
    ]);
    read_folder(&python?, "libexec/gpuckpt/python".as_ref(), &mut files)?;
    let hashes = Vec::from_iter(files.iter().map(|(name, bytes)| (name, short_hash(bytes))));
    let copy = dir.join(short_hash(json!(hashes).to_string()));
    if copy.exists() {
        return Ok(copy);
    }
    let partial = tempfile::tempdir_in(dir)?;
    fs::set_permissions(&partial, Permissions::from_mode(0o755))?;
    OpenFolder::create(&partial.path().join(hook::MOUNT_POINT), 0o755)?;
    for (name, bytes) in files {
        let path = partial.path().join(&name);
        OpenFolder::create(path.parent().unwrap_or(&path), 0o755)?;
        let mut file = fs::File::create(&path)?;
        file.write_all(&bytes).and_then(|()| file.sync_all())?;
        file.set_permissions(Permissions::from_mode(if name.starts_with("bin") {
            0o755
        } else {
            0o644
        }))?;
    }
    // Another `gpuckpt cdi` may have been quicker.
    fs::rename(&partial, &copy).or_else(|error| if copy.exists() { Ok(()) } else { Err(error) })?;
    Ok(copy)
}

fn read_folder(from: &Path, to: &Path, files: &mut BTreeMap<PathBuf, Vec<u8>>) -> Result<()> {
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        let (from, to) = (from.join(&name), to.join(&name));
        if from.is_file() {
            files.insert(to, fs::read(from)?);
        } else if name != "__pycache__" {
            read_folder(&from, &to, files)?;
        }
    }
    Ok(())
}
