//! Which names a container may use. That follows from what only its runtime or the kubelet can set.

use super::Caller;
use gpuckpt_protocol::Failure;
use std::{fs, path::Path};

/// Where a runtime mounts a folder whose name is the container's scope. At the top of the root, nothing in the
/// container can move another mount there.
pub const SCOPE_MOUNT: &str = "/.gpuckpt-scope";

/// Such as `namespace:default`, `scope:team-a` or `user:1000`. The kubelet has a folder for each pod in `pod_logs`.
pub fn scope_of(caller: &Caller, pod_logs: &Path) -> Result<String, Failure> {
    if caller.cgroups.contains("kubepods") {
        let pod = pod_in(&caller.cgroups).ok_or(Failure::refusal(
            "the container's cgroup is named like a pod's, and is not below a kubelet's usual root",
        ))?;
        let folders = fs::read_dir(pod_logs).into_iter().flatten().flatten();
        let mut names = folders.filter_map(|it| it.file_name().into_string().ok());
        let namespace = names.find_map(|name| namespace_in(&name, &pod).map(String::from));
        return namespace.map(|it| format!("namespace:{it}")).ok_or(Failure::refusal(format!(
            "the daemon finds no folder of pod {pod} in {pod_logs:?}, and so does not know its namespace; give it the kubelet's with --pod-logs"
        )));
    }
    let mounts = fs::read(caller.process.path("mountinfo")).unwrap_or_default();
    let mounted = mounted_in(&String::from_utf8_lossy(&mounts)).map(|it| format!("scope:{it}"));
    Ok(mounted.unwrap_or_else(|| format!("user:{}", caller.rights.credentials.user)))
}

/// The uid in the outermost cgroup named `podUID`, or `kubepods-besteffort-podUID.slice` under systemd.
fn pod_in(cgroups: &str) -> Option<String> {
    let below_the_kubelet = cgroups.lines().filter_map(|line| line.split_once("kubepods"));
    // Whoever owns another cgroup could give those names to its children.
    let is_the_kubelets =
        |above: &str| above.split('/').skip(1).all(|it| it.is_empty() || it.starts_with("kubelet"));
    let mut words = below_the_kubelet
        .filter(|(above, _)| is_the_kubelets(above))
        .flat_map(|(_, path)| path.split('/'));
    words.find_map(|name| {
        let uid = name.strip_prefix("pod").or(name.rsplit_once("-pod").map(|it| it.1))?;
        Some(uid.trim_end_matches(".slice").replace('_', "-"))
    })
}

/// A pod's folder is named `NAMESPACE_NAME_UID`.
fn namespace_in<'a>(folder: &'a str, pod: &str) -> Option<&'a str> {
    let (namespace, rest) = folder.split_once('_')?;
    (rest.rsplit_once('_')?.1 == pod).then_some(namespace)
}

/// The fourth word of a line is the mount's source, and the fifth its place.
fn mounted_in(mounts: &str) -> Option<&str> {
    mounts.lines().find_map(|line| {
        let mut words = line.split(' ').skip(3);
        let source = words.next().filter(|_| words.next() == Some(SCOPE_MOUNT))?;
        source.trim_end_matches("//deleted").rsplit('/').next()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_found_under_each_cgroup_driver_and_by_its_whole_uid() {
        for cgroup in [
            "0::/kubepods/besteffort/pod12-ab/f00/pod99",
            "0::/kubepods/pod12-ab/f00",
            "0::/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod12_ab.slice/cri-f00.scope",
            "4:memory:/\n0::/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod12_ab.slice/cri-f00.scope",
        ] {
            assert_eq!(pod_in(cgroup).as_deref(), Some("12-ab"), "{cgroup}");
        }
        assert_eq!(pod_in("0::/docker/f00/kubepods/pod12-ab"), None);
        assert_eq!(pod_in("0::/machine.slice/libpod-f00.scope/podman"), None);
        assert_eq!(namespace_in("team-a_llama-0_12-ab", "12-ab"), Some("team-a"));
        assert_eq!(namespace_in("team-a_llama-0_912-ab", "12-ab"), None);
    }

    #[test]
    fn only_the_mount_at_the_top_names_a_scope() {
        let line = |place| format!("9 8 0:1 /lib/gpuckpt/scopes/a {place} ro - ext4 /dev/vda rw\n");
        assert_eq!(mounted_in(&line(SCOPE_MOUNT)), Some("a"));
        assert_eq!(mounted_in(&line("/data/.gpuckpt-scope")), None);
    }
}
