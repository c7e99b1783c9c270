//! The exceptions that one table of the policy makes to the local rule.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use base::error::Result;
use egress::local::is_link_local;
use egress::{Exception, Rule};

/// Lists the node's own addresses. It is called only for a policy that may name one.
pub type NodeAddresses<'a> = &'a dyn Fn() -> Result<Vec<IpNet>>;

/// The key `local_access`, with the exceptions that the same table's `egress` makes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LocalAccess {
    /// Once the operator has set the key, a caller's `--allow` no longer opens the node.
    pub is_set: bool,
    pub exceptions: Vec<Exception>,
}

impl<'a> IntoIterator for &'a LocalAccess {
    type Item = &'a Exception;
    type IntoIter = std::slice::Iter<'a, Exception>;

    fn into_iter(self) -> Self::IntoIter {
        self.exceptions.iter()
    }
}

impl LocalAccess {
    /// Adds those rules of the table's own list that are wholly link-local, or name one of the node's addresses.
    pub(super) fn add_listed(&mut self, list: &[Rule], node: NodeAddresses) -> Result<()> {
        let listed = Vec::from_iter(list.iter().filter_map(Exception::of));
        let node = match listed.iter().any(|it| it.single().is_some()) {
            true => node()?,
            false => Vec::new(),
        };
        for it in listed {
            let is_local = it.range.as_ref().is_some_and(is_link_local) || it.names_one_of(&node);
            if is_local && !self.exceptions.contains(&it) {
                self.exceptions.push(it);
            }
        }
        Ok(())
    }
}
