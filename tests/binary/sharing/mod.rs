//! One agent for several real users, in a mount namespace that has its own `/run` and its own list of users.

mod fairness;
mod identity;
mod isolation;
mod oversight;
mod owners;
#[cfg(feature = "dashboard")]
mod permissions;
mod real_use;
mod serving;
mod upkeep;

use crate::harness::*;

/// Alice is in the group `data`, and Carol in `admins`.
const SET_UP: &str = r#"
set -e; cd ..; chmod 755 .; chmod 1777 work; mkdir run
echo root:x:0:0::$PWD/home:/bin/bash >passwd
printf 'root:x:0:\ndata:x:2100:alice\nadmins:x:2101:carol\n' >group
: >shadow
id=2001
for name in alice bob carol; do
  echo $name:x:$id:$id::$PWD/home/$name:/bin/bash >>passwd; echo $name:x:$id: >>group
  install -d -m 700 -o $id -g $id home/$name; id=$((id + 1))
done
mount --bind passwd /etc/passwd; mount --bind shadow /etc/shadow
 mount --bind group /etc/group; mount --bind run /run; cd work"#;

struct Lab {
    alice: Sandbox,
    bob: Sandbox,
    carol: Sandbox,
    root: Sandbox,
}

impl Lab {
    fn new() -> Result<Self, String> {
        Self::with(&[])
    }

    fn with(settings: &[(&str, &str)]) -> Result<Self, String> {
        let root = Sandbox::new().with("HEADLET_ADMIN_GROUP", "admins");
        root.copy_programs();
        let mut root = root.with_mounts(SET_UP)?;
        let [alice, bob, carol] = ["alice", "bob", "carol"].map(|name| root.as_user(name));
        for (name, value) in settings {
            root.set(name, value);
        }
        root.start_agent(&["--shared"]);
        Ok(Self { alice, bob, carol, root })
    }
}
