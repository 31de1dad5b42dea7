//! The differences in SQL text and in values that the shared code must know of.

use sqlparser::dialect::{MySqlDialect, PostgreSqlDialect, SQLiteDialect};

use super::link::Param;
use super::{Locking, mysql, postgres, sqlite};
use crate::route::{Cell, Column, Kind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Postgres,
    MySql,
    Sqlite,
}

impl Dialect {
    pub fn grammar(self) -> &'static dyn sqlparser::dialect::Dialect {
        match self {
            Dialect::Postgres => &PostgreSqlDialect {},
            Dialect::MySql => &MySqlDialect {},
            Dialect::Sqlite => &SQLiteDialect {},
        }
    }

    pub fn quote(self, identifier: &str) -> String {
        match self {
            Dialect::Postgres => format!("\"{}\"", identifier.replace('"', "\"\"")),
            // SQLite reads a double-quoted name that is no column as a string.
            Dialect::MySql | Dialect::Sqlite => format!("`{}`", identifier.replace('`', "``")),
        }
    }

    /// The marker of parameter `number`, counted from 1.
    pub fn marker(self, number: usize) -> String {
        match self {
            Dialect::Postgres => format!("${number}"),
            Dialect::MySql => "?".into(),
            Dialect::Sqlite => format!("?{number}"),
        }
    }

    /// `source`, a bound value, as an expression of the column's type.
    pub fn input(self, column: &Column, source: &str) -> String {
        match (self, &column.kind) {
            (Dialect::Postgres, _) => postgres::values::input(column, source),
            // MySQL would compare a decimal with a string as two floats.
            (Dialect::MySql, Kind::Decimal { digits: Some((precision, scale)) }) => {
                format!("CAST({source} AS DECIMAL({precision},{scale}))")
            }
            _ => source.into(),
        }
    }

    /// A select list for columns of the relation `alias`, which [`Self::present`] can read.
    pub fn outputs(self, alias: &str, columns: &[Column]) -> String {
        let output = |column: &Column| {
            let source = format!("{alias}.{}", self.quote(&column.name));
            match self {
                Dialect::Postgres => postgres::values::output(column, &source),
                _ => source,
            }
        };
        columns.iter().map(output).collect::<Vec<_>>().join(", ")
    }

    pub fn lock_clause(self, locking: Locking) -> &'static str {
        match (self, locking) {
            (Dialect::Postgres, Locking::Wait) => " FOR NO KEY UPDATE",
            (Dialect::Postgres, Locking::NoWait) => " FOR NO KEY UPDATE NOWAIT",
            (Dialect::MySql, Locking::Wait) => " FOR UPDATE",
            (Dialect::MySql, Locking::NoWait) => " FOR UPDATE NOWAIT",
            // The transaction holds the one write lock.
            (Dialect::Sqlite, _) => "",
        }
    }

    /// Fails if this database cannot hold the value unchanged.
    pub fn bind(self, column: &Column, cell: &Cell) -> Result<Param, String> {
        let param = match self {
            Dialect::Postgres => postgres::values::text(cell).map(Param::Text),
            Dialect::MySql => mysql::values::bind(&column.kind, cell),
            Dialect::Sqlite => sqlite::values::bind(&column.kind, cell),
        };
        param.map_err(|cause| format!("`{}` {cause}", column.name))
    }

    /// Turns the driver's cells into those of the route, as far as they allow.
    pub fn present(self, columns: &[Column], row: &mut [Cell]) -> Result<(), String> {
        let mut outcome = Ok(());
        for (column, cell) in columns.iter().zip(row) {
            match self {
                Dialect::Postgres => postgres::values::present(&column.kind, cell),
                Dialect::MySql => {}
                Dialect::Sqlite => sqlite::values::present(&column.kind, cell),
            }
            if column.kind == Kind::Json && !matches!(cell, Cell::Null | Cell::Bare(_)) {
                match column.kind.accept(cell.bytes().unwrap_or_default()) {
                    Ok(document) => *cell = document,
                    Err(_) => outcome = Err(format!("`{}` does not hold JSON", column.name)),
                }
            }
        }
        outcome
    }
}
