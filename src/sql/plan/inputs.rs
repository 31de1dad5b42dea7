//! The types of a statement's placeholders: from the columns that they meet, and on PostgreSQL
//! from the server too.

use crate::route::{Column, Declared, Fold, Kind, Pattern};
use crate::sql::Fault;
use crate::sql::catalog::Catalog;
use crate::sql::dialect::Dialect;
use crate::sql::statement::Statement;
use crate::sql::syntax::Syntax;
use crate::sql::template::Template;

pub struct Input {
    pub name: String,
    pub kind: Option<Kind>,
    pub cast: Option<String>,
}

impl Input {
    pub fn into_column(self, kind: Kind) -> Column {
        Column { name: self.name, kind, cast: self.cast, generated: false }
    }
}

/// The pattern's placeholders first, whether they are used or not, and then the other names.
pub async fn inputs(
    catalog: &mut Catalog,
    pattern: &Pattern,
    template: &Template,
    syntax: &Syntax,
) -> Result<Vec<Input>, Fault> {
    let mut inputs: Vec<Input> = Vec::new();
    let keys = pattern.placeholders().iter().map(|slot| slot.name.as_str());
    for name in keys.chain(template.holes().map(|(name, _)| name)) {
        if inputs.iter().all(|known| known.name != name) {
            let kind = column_kind(catalog, template, syntax, name).await?;
            inputs.push(Input { name: name.into(), kind, cast: None });
        }
    }
    if catalog.dialect == Dialect::Postgres && infer(catalog, template, &mut inputs).await.is_err()
    {
        for (input, slot) in inputs.iter_mut().zip(pattern.placeholders()) {
            input.cast = slot.declared.map(|declared| match declared {
                Declared::Int => "bigint".into(),
                Declared::Text => "text".into(),
                Declared::Uuid => "uuid".into(),
            });
        }
        infer(catalog, template, &mut inputs).await?;
    }
    Ok(inputs)
}

/// Asks the server about the inputs that have no cast yet.
async fn infer(catalog: &mut Catalog, sql: &Template, inputs: &mut [Input]) -> Result<(), Fault> {
    let column =
        |it: &Input| Column { cast: it.cast.clone(), ..Column::computed(&it.name, Kind::Other) };
    let statement =
        Statement::new(catalog.dialect, inputs.iter().map(column).collect()).template(sql);
    let inferred = catalog.link.describe(&statement.sql()).await?.params;
    for (&index, param) in statement.bound().iter().zip(inferred) {
        let input = &mut inputs[index];
        if input.cast.is_none() {
            input.cast = param.cast;
            input.kind.get_or_insert(loosen(param.kind, Fold::Ascii));
        }
    }
    Ok(())
}

/// The type of the columns that `name` meets, if they agree.
async fn column_kind(
    catalog: &mut Catalog,
    template: &Template,
    syntax: &Syntax,
    name: &str,
) -> Result<Option<Kind>, Fault> {
    let (mut kinds, mut plain_equalities) = (Vec::new(), 0);
    for meeting in syntax.meetings.iter().filter(|meeting| meeting.placeholder == name) {
        let mut is_plain = None;
        for (alias, table) in &syntax.aliases {
            if meeting.qualifier.as_ref().is_none_or(|it| it.eq_ignore_ascii_case(alias))
                && let Some(table) = catalog.table(table).await?
                && let Some(column) = table.column(&meeting.column)
            {
                kinds.push(if meeting.is_equal {
                    column.kind.clone()
                } else {
                    widen(&column.kind)
                });
                is_plain = Some(is_plain.unwrap_or(meeting.is_equal) && table.view.is_none());
            }
        }
        plain_equalities += usize::from(is_plain == Some(true));
    }
    let kind = kinds.into_iter().map(Some).reduce(|a, b| merge(a?, b?)).flatten();
    let kind = kind.filter(|kind| catalog.dialect != Dialect::Sqlite || *kind != Kind::Other);
    // Anything but `column = :name` may compare without regard to case.
    let uses = template.holes().filter(|(used, _)| *used == name).count();
    let is_plain = plain_equalities == uses && !syntax.has_derived_tables;
    Ok(kind.map(|kind| if is_plain { kind } else { loosen(kind, Fold::Ascii) }))
}

fn loosen(kind: Kind, at_least: Fold) -> Kind {
    match kind {
        Kind::Text { fold, max_chars, labels } => {
            Kind::Text { fold: fold.max(at_least), max_chars, labels }
        }
        other => other,
    }
}

/// A bound in `price < :max` need not be a value that the column can hold.
fn widen(kind: &Kind) -> Kind {
    match kind {
        Kind::Int { max, .. } => {
            Kind::Int { min: i64::MIN.into(), max: (*max).max(i64::MAX.into()) }
        }
        Kind::Decimal { .. } => Kind::Decimal { digits: None },
        Kind::Text { fold, .. } => Kind::text(*fold),
        other => other.clone(),
    }
}

fn merge(a: Kind, b: Kind) -> Option<Kind> {
    match (&a, &b) {
        _ if a == b => Some(a),
        (Kind::Int { min, max }, Kind::Int { min: low, max: high }) => {
            Some(Kind::Int { min: *min.min(low), max: *max.max(high) })
        }
        (Kind::Text { fold, .. }, Kind::Text { fold: other, .. }) => {
            Some(Kind::text(*fold.max(other)))
        }
        (Kind::Decimal { .. }, Kind::Decimal { .. }) => Some(Kind::Decimal { digits: None }),
        _ => None,
    }
}
