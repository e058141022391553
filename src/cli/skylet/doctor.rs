//! What `headlet doctor` says of SkyPilot.

use crate::cli::doctor::Finding;
use crate::skypilot::native::coverage;
use crate::skypilot::node::Node;
use crate::skypilot::restart::Invocation;
use crate::skypilot::takeover;

/// `None` unless SkyPilot has provisioned this node.
pub fn finding() -> Option<Finding> {
    let node = Node::provisioned()?;
    let (covered, advice) = match coverage::of(&node) {
        Ok(found) if found.is_covered => (format!("{} is covered: its jobs can run natively", found.release), None),
        Ok(found) => (
            format!("{} is not covered: its jobs run on Ray", found.release),
            Some("a newer headlet may cover it; CONTRIBUTING.md tells how to add a release"),
        ),
        Err(error) => (format!("not covered: {error}"), Some("check the Python named in ~/.sky/python_path")),
    };
    let (standing, next) = match (takeover::is_standing_in(&node), Invocation::installed(&node).is_some()) {
        (true, true) => ("headlet is installed", None),
        (true, false) => ("headlet stands in until the node stops", Some("`headlet skylet --install` makes it stay")),
        (false, _) => ("headlet does not stand in", Some("`headlet skylet --install` takes over")),
    };
    Some((format!("{covered}; {standing}"), advice.or(next)))
}
