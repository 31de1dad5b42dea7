//! Which keys a changed row affects. Whatever cannot be turned into keys covers whole routes.

use smallvec::SmallVec;

use super::{Cell, Column, Pattern, Route, Router};
use crate::key::{Key, RouteId, Scope};

/// The columns that are known of one row.
#[derive(Clone, Copy)]
pub struct Image<'a> {
    pub columns: &'a [Column],
    pub cells: &'a [Cell],
    /// Marks the cells that hold nothing known. It may be empty.
    pub unknown: &'a [bool],
}

#[derive(Clone, Copy)]
pub enum Change<'a> {
    Insert(Image<'a>),
    Update(Image<'a>, Image<'a>),
    Delete(Image<'a>),
    /// Any rows may have changed in any way.
    Unknown,
}

/// How a row's columns spell the placeholders of one route.
#[derive(Clone, Debug)]
pub struct KeyMap {
    pub route: RouteId,
    parts: Vec<Vec<Piece>>,
}

#[derive(Clone, Debug)]
enum Piece {
    Literal(Vec<u8>),
    Column(String),
}

/// What depends on one table.
#[derive(Clone, Debug, Default)]
pub struct TableEffects {
    pub keys: Vec<KeyMap>,
    /// Routes that read the table and cannot say which key a row affects.
    pub routes: Vec<RouteId>,
    /// Routes on the tables that a delete cascades to.
    pub on_delete: Vec<RouteId>,
    /// Referenced columns, and the routes on the tables that a change to them cascades to.
    pub on_update: Vec<(Vec<String>, Vec<RouteId>)>,
}

impl<'a> Image<'a> {
    pub fn new(columns: &'a [Column], cells: &'a [Cell]) -> Image<'a> {
        Image { columns, cells, unknown: &[] }
    }

    fn get(&self, name: &str) -> Option<&'a Cell> {
        let position = self.columns.iter().position(|column| column.name == name)?;
        self.cells.get(position).filter(|_| self.unknown.get(position) != Some(&true))
    }
}

/// Stands for a column while a template is matched against a pattern. It is no part of UTF-8.
const HOLE: u8 = 0xff;

impl KeyMap {
    /// One column for each placeholder.
    pub fn direct(route: RouteId, columns: impl Iterator<Item = String>) -> KeyMap {
        KeyMap { route, parts: columns.map(|name| vec![Piece::Column(name)]).collect() }
    }

    /// `columns` holds the column behind each of the template's placeholders.
    /// `None` if `template` does not spell keys of `route`.
    pub fn from_template(route: &Route, template: &Pattern, columns: &[String]) -> Option<KeyMap> {
        let mut sample = template.prefix().to_vec();
        for slot in template.placeholders() {
            sample.push(HOLE);
            sample.extend(&slot.after);
        }
        let mut columns = columns.iter().cloned();
        let mut pieces = |captured: &[u8]| {
            (captured.chunk_by(|a, b| *a != HOLE && *b != HOLE))
                .map(|run| match run {
                    [HOLE] => columns.next().map(Piece::Column),
                    literal => Some(Piece::Literal(literal.to_vec())),
                })
                .collect()
        };
        let parts = route.pattern.capture(&sample)?.into_iter().map(&mut pieces);
        Some(KeyMap { route: route.id, parts: parts.collect::<Option<_>>()? })
    }

    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().flatten().filter_map(|piece| match piece {
            Piece::Column(name) => Some(name.as_str()),
            Piece::Literal(_) => None,
        })
    }

    /// The key of a row: `Ok(None)` if a NULL leaves it without one, `Err` if it cannot be told.
    pub fn key(&self, route: &Route, row: Image) -> Result<Option<Key>, RouteId> {
        let (mut text, mut spans) = (route.pattern.prefix().to_vec(), SmallVec::<[_; 4]>::new());
        let parts = self.parts.iter().zip(&route.parts);
        for ((pieces, part), slot) in parts.zip(route.pattern.placeholders()) {
            let start = text.len();
            for piece in pieces {
                match piece {
                    Piece::Literal(literal) => text.extend(literal),
                    Piece::Column(name) => match row.get(name).ok_or(self.route)? {
                        Cell::Null => return Ok(None),
                        cell => part.spell(cell, &mut text),
                    },
                }
            }
            spans.push(start..text.len());
            text.extend(&slot.after);
        }
        let place = route.place(spans.into_iter().map(|span| &text[span]));
        Ok(Some(Key { place: place.map_err(|_| self.route)?, text: text[..].into() }))
    }
}

impl TableEffects {
    /// The columns that an [`Image`] needs so that no route is covered needlessly.
    pub fn watched(&self) -> impl Iterator<Item = &str> {
        let referenced = self.on_update.iter().flat_map(|(columns, _)| columns);
        self.keys.iter().flat_map(KeyMap::columns).chain(referenced.map(String::as_str))
    }

    pub fn dependents(&self) -> impl Iterator<Item = RouteId> {
        self.keys.iter().map(|map| map.route).chain(self.routes.iter().copied())
    }

    /// As [`Self::dependents`], with those of the tables that changes cascade to.
    pub fn affected(&self) -> impl Iterator<Item = RouteId> {
        let on_update = self.on_update.iter().flat_map(|(_, routes)| routes);
        self.dependents().chain(self.on_delete.iter().chain(on_update).copied())
    }

    pub fn cover(&self, router: &Router, change: Change, scopes: &mut Vec<Scope>) {
        let (old, new) = match change {
            Change::Insert(new) => (None, Some(new)),
            Change::Update(old, new) => (Some(old), Some(new)),
            Change::Delete(old) => (Some(old), None),
            Change::Unknown => (None, None),
        };
        let unknown = matches!(change, Change::Unknown);
        let mut whole = if unknown { self.dependents().collect() } else { self.routes.clone() };
        for map in &self.keys {
            let route = router.route(map.route);
            for row in old.into_iter().chain(new) {
                match map.key(route, row) {
                    Ok(key) => key.into_iter().for_each(|key| route.cover(key, scopes)),
                    Err(route) => whole.push(route),
                }
            }
        }
        if new.is_none() {
            whole.extend(&self.on_delete);
        }
        for (columns, routes) in &self.on_update {
            let differs = |(old, new): (Image, Image)| {
                columns.iter().any(|name| old.get(name).is_none() || old.get(name) != new.get(name))
            };
            if unknown || old.zip(new).is_some_and(differs) {
                whole.extend(routes);
            }
        }
        scopes.extend(whole.into_iter().map(Scope::Route));
    }
}
