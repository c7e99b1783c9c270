//! Which of two values of a key is the stricter, and how to say that one is not.

use std::fmt::Display;
use std::path::PathBuf;

use ipnet::IpNet;

use super::local::LocalAccess;
use bundle::ContainerPath;
use egress::Exception;
use egress::secret::{self, Grant};

pub fn lower<T: Copy + PartialOrd>(a: &T, b: &T) -> Option<T> {
    Some(if b < a { *b } else { *a })
}

/// No value is no limit.
pub fn lower_if_set<T: Copy + PartialOrd>(a: &Option<T>, b: &Option<T>) -> Option<Option<T>> {
    Some(a.zip(*b).and_then(|(a, b)| lower(&a, &b)).or(*a).or(*b))
}

/// `ranks` has every value, the strictest first.
pub fn ranked<T: Copy + PartialEq, const N: usize>(ranks: [T; N]) -> impl Fn(&T, &T) -> Option<T> {
    move |a, b| ranks.into_iter().find(|rank| rank == a || rank == b)
}

/// For grants: what both allow.
pub fn common<T: Clone + PartialEq>(a: &[T], b: &[T]) -> Option<Vec<T>> {
    Some(b.iter().filter(|item| a.contains(item)).cloned().collect())
}

/// For grants of folders, with all beneath them: what both allow.
pub fn within_both(a: &[PathBuf], b: &[PathBuf]) -> Option<Vec<PathBuf>> {
    overlap(a, b, |wide, narrow| narrow.starts_with(wide))
}

/// The same, for folders inside the container.
pub fn inside_both(a: &[ContainerPath], b: &[ContainerPath]) -> Option<Vec<ContainerPath>> {
    overlap(a, b, |wide, narrow| narrow.is_within(wide.as_str()))
}

/// For restrictions: those of either.
pub fn either<T: Clone + PartialEq>(a: &[T], b: &[T]) -> Option<Vec<T>> {
    let only_in_a = a.iter().filter(|item| !b.contains(item));
    Some(b.iter().chain(only_in_a).cloned().collect())
}

pub fn ranges_in_both(a: &[IpNet], b: &[IpNet]) -> Option<Vec<IpNet>> {
    overlap(a, b, |wide, narrow| wide.contains(narrow))
}

pub fn open_in_both(a: &LocalAccess, b: &LocalAccess) -> Option<LocalAccess> {
    Some(LocalAccess {
        is_set: a.is_set || b.is_set,
        exceptions: overlap(&a.exceptions, &b.exceptions, Exception::covers)?,
    })
}

/// For secrets: the names of either list, each with the hosts that both allow it.
pub fn hidden_in_either(a: &[Grant], b: &[Grant]) -> Option<Vec<Grant>> {
    Some(secret::in_both(a, b))
}

/// The items of each list that one of the other's `contains`.
fn overlap<T: Clone + PartialEq>(
    a: &[T],
    b: &[T],
    contains: impl Fn(&T, &T) -> bool,
) -> Option<Vec<T>> {
    let holds = |list: &[T], item: &T| list.iter().any(|it| contains(it, item));
    let of_b = b.iter().filter(|item| holds(a, item));
    let of_a = a.iter().filter(|item| holds(b, item) && !b.contains(item));
    Some(of_b.chain(of_a).cloned().collect())
}

pub fn unordered<T: Clone + PartialEq>(a: &T, b: &T) -> Option<T> {
    (a == b).then(|| a.clone())
}

pub fn raised<T: Copy, D: Display>(show: impl Fn(T) -> D) -> impl Fn(&T, &T) -> Vec<String> {
    move |&from, &to| vec![format!("is raised from {} to {}", show(from), show(to))]
}

pub fn says<T>(note: impl Fn(&T) -> &'static str) -> impl Fn(&T, &T) -> Vec<String> {
    move |_, to| vec![note(to).into()]
}

pub fn says_of<T: PartialEq>(value: T, note: &'static str) -> impl Fn(&T, &T) -> Vec<String> {
    move |_, to| Vec::from_iter((*to == value).then(|| note.into()))
}

/// One note for each item of a list, or for a value that is set.
pub fn each<L, T>(note: impl Fn(&T) -> String) -> impl Fn(&L, &L) -> Vec<String>
where
    for<'a> &'a L: IntoIterator<Item = &'a T>,
{
    move |_, to| to.into_iter().map(&note).collect()
}
