//! What the workload has been told about names.

use std::collections::HashMap;
use std::mem::replace;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use egress::{Name, stand_in};

/// Past this many names, the oldest one's stand-in goes to the newest.
const MOST: usize = 4096;

#[derive(Default)]
pub struct Names {
    given: Vec<Name>,
    indexes: HashMap<Name, u16>,
    next: usize,
    /// The name that last resolved to each real address.
    real: HashMap<IpAddr, Name>,
}

impl Names {
    pub fn stand_ins(&mut self, name: &Name) -> (Ipv4Addr, Ipv6Addr) {
        if !self.indexes.contains_key(name) {
            match self.given.get_mut(self.next) {
                Some(oldest) => _ = self.indexes.remove(&replace(oldest, name.clone())),
                None => self.given.push(name.clone()),
            }
            self.indexes.insert(name.clone(), self.next as u16);
            self.next = (self.next + 1) % MOST;
        }
        stand_in::of(self.indexes[name])
    }

    /// The name that `address` stands in for.
    pub fn behind(&self, address: IpAddr) -> Option<Name> {
        let index = usize::from(stand_in::index(address)?);
        self.given.get(index).cloned()
    }

    pub fn note(&mut self, name: &Name, addresses: &[IpAddr]) {
        if self.real.len() >= MOST {
            self.real.clear();
        }
        self.real
            .extend(addresses.iter().map(|&it| (it, name.clone())));
    }

    /// A name that has resolved to this real address. Knowing the name does not allow the address.
    pub fn known_as(&self, address: IpAddr) -> Option<Name> {
        self.real.get(&address).cloned()
    }
}

#[test]
fn a_stand_in_leads_back_to_its_name_until_it_is_the_oldest_of_too_many() {
    let mut names = Names::default();
    let name = |number: usize| Name::parse(&format!("n{number}.test")).unwrap();
    let (short, long) = names.stand_ins(&name(0));
    (0..MOST).for_each(|number| _ = names.stand_ins(&name(number)));
    assert_eq!(names.behind(short.into()), Some(name(0)));
    assert_eq!(names.behind(long.into()), Some(name(0)));
    assert_eq!(names.stand_ins(&name(MOST)).0, short);
    assert_eq!(names.behind(short.into()), Some(name(MOST)));
    assert_eq!(names.indexes.len(), MOST);
}
