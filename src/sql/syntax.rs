//! What a statement's syntax tells: its tables, the columns that its placeholders meet, and which
//! rows it changes. SQL that the parser does not know gets the most cautious answer to each.

use std::ops::ControlFlow;

use sqlparser::ast::{
    self, AssignmentTarget, BinaryOperator, Expr, FromTable, ObjectName, OnConflictAction,
    OnInsert, OrderByKind, SelectItem, SetExpr, SqliteOnConflict, Statement, TableFactor,
    TableObject, TableWithJoins, Value, Visit, Visitor,
};
use sqlparser::parser::Parser;

use super::catalog::Name;
use super::template::Template;

#[derive(Default)]
pub struct Syntax {
    /// Every table that the statement names, and perhaps names that are no table.
    pub relations: Vec<Name>,
    /// The names of its common table expressions.
    pub own_names: Vec<String>,
    /// What a column may be qualified with.
    pub aliases: Vec<(String, Name)>,
    pub meetings: Vec<Meeting>,
    /// A column name may stand for an expression of a subquery.
    pub has_derived_tables: bool,
    pub action: Action,
    /// Each column that is assigned or inserted, with the placeholder that is its whole value.
    pub copies: Vec<(String, String)>,
    statement: Option<Statement>,
}

/// A placeholder that is compared with a column, or assigned to one.
pub struct Meeting {
    pub placeholder: String,
    pub qualifier: Option<String>,
    pub column: String,
    /// By `=` or an assignment, so the value is one that the column can hold.
    pub is_equal: bool,
}

#[derive(Default)]
pub enum Action {
    /// It may change any rows of the tables that it names.
    #[default]
    Unclear,
    /// A query or a CALL. How many rows it matches says nothing of what it wrote.
    Call,
    /// An UPDATE or DELETE of one table, with a condition that can be run as a query.
    Filtered { table: Name, alias: Option<String>, assigned: Option<Vec<String>> },
    /// One row.
    Insert { table: Name, listed: Vec<String>, upsert: Option<Upsert> },
}

pub struct Upsert {
    pub assigned: Vec<String>,
    /// The unique key whose conflict it handles, if it names one.
    pub key: Option<Vec<String>>,
}

pub enum Order {
    None,
    /// Positions in the select list, and whether each descends.
    ByOutput(Vec<(usize, bool)>),
    Other,
}

impl Syntax {
    pub fn of(template: &Template) -> Syntax {
        let parsed = Parser::parse_sql(template.dialect.grammar(), &template.text);
        let Some(statement) = parsed.ok().and_then(|mut statements| statements.pop()) else {
            return Syntax { relations: template.possible_names(), ..Syntax::default() };
        };
        let mut syntax = Syntax::default();
        let _ = statement.visit(&mut syntax);
        syntax.action = syntax.read_action(&statement).unwrap_or_default();
        syntax.statement = Some(statement);
        syntax
    }

    pub fn is_query(&self) -> Option<bool> {
        self.statement.as_ref().map(|statement| matches!(statement, Statement::Query(_)))
    }

    /// `outputs` are the names of the query's columns.
    pub fn order(&self, outputs: &[&str]) -> Order {
        let Some(Statement::Query(query)) = &self.statement else { return Order::Other };
        let terms = match query.order_by.as_ref().map(|order| &order.kind) {
            None if matches!(*query.body, SetExpr::Query(_)) => return Order::Other,
            None => return Order::None,
            Some(OrderByKind::Expressions(terms)) => terms,
            Some(_) => return Order::Other,
        };
        let term = |term: &ast::OrderByExpr| {
            let position = output_position(query, outputs, &term.expr)?;
            let direction = term.options.to_string();
            matches!(direction.trim(), "" | "ASC" | "DESC")
                .then_some((position, direction.trim() == "DESC"))
        };
        terms.iter().map(term).collect::<Option<_>>().map_or(Order::Other, Order::ByOutput)
    }

    fn read_action(&mut self, statement: &Statement) -> Option<Action> {
        match statement {
            Statement::Call(_) => Some(Action::Call),
            Statement::Query(query) if query.with.is_none() => Some(Action::Call),
            Statement::Update(update) => {
                let assigned = self.read_assignments(&update.assignments)?;
                let is_simple = update.from.is_none()
                    && update.returning.is_none()
                    && update.or.is_none()
                    && update.order_by.is_empty()
                    && update.limit.is_none();
                filtered(
                    &update.table,
                    update.selection.as_ref().filter(|_| is_simple)?,
                    Some(assigned),
                )
            }
            Statement::Delete(delete) => {
                let (FromTable::WithFromKeyword(from) | FromTable::WithoutKeyword(from)) =
                    &delete.from;
                let is_simple = from.len() == 1
                    && delete.using.is_none()
                    && delete.returning.is_none()
                    && delete.order_by.is_empty()
                    && delete.limit.is_none();
                filtered(from.first()?, delete.selection.as_ref().filter(|_| is_simple)?, None)
            }
            Statement::Insert(insert) => self.read_insert(insert),
            _ => None,
        }
    }

    fn read_insert(&mut self, insert: &ast::Insert) -> Option<Action> {
        let (TableObject::TableName(table), SetExpr::Values(values)) =
            (&insert.table, &*insert.source.as_ref()?.body)
        else {
            return None;
        };
        let [row] = &values.rows[..] else { return None };
        let table = name(table)?;
        self.aliases.push((table.split().1.into(), table.clone()));
        let listed: Vec<String> = insert.columns.iter().map(last_word).collect::<Option<_>>()?;
        for (column, value) in listed.iter().zip(row.iter()) {
            self.copy(column, value);
        }
        let upsert = match &insert.on {
            None => None,
            Some(OnInsert::DuplicateKeyUpdate(set)) => {
                Some(Upsert { assigned: self.read_assignments(set)?, key: None })
            }
            Some(OnInsert::OnConflict(conflict)) => match &conflict.action {
                OnConflictAction::DoNothing => None,
                OnConflictAction::DoUpdate(update) => {
                    let key = match &conflict.conflict_target {
                        Some(ast::ConflictTarget::Columns { columns, .. }) => {
                            Some(columns.iter().map(|it| it.value.clone()).collect())
                        }
                        _ => None,
                    };
                    Some(Upsert { assigned: self.read_assignments(&update.assignments)?, key })
                }
            },
            Some(_) => return None,
        };
        // REPLACE deletes whichever rows are in its way.
        let replaces = insert.replace_into || insert.or == Some(SqliteOnConflict::Replace);
        (!replaces).then_some(Action::Insert { table, listed, upsert })
    }

    fn read_assignments(&mut self, assignments: &[ast::Assignment]) -> Option<Vec<String>> {
        let mut columns = Vec::new();
        for assignment in assignments {
            let AssignmentTarget::ColumnName(target) = &assignment.target else { return None };
            let column = last_word(target)?;
            self.copy(&column, &assignment.value);
            columns.push(column);
        }
        Some(columns)
    }

    fn copy(&mut self, column: &str, value: &Expr) {
        self.copies.extend(placeholder(value).map(|name| (column.into(), name.into())));
        self.meet(None, column, value, true);
    }

    fn meet(&mut self, qualifier: Option<&str>, column: &str, value: &Expr, is_equal: bool) {
        self.meetings.extend(placeholder(value).map(|placeholder| Meeting {
            placeholder: placeholder.into(),
            qualifier: qualifier.map(Into::into),
            column: column.into(),
            is_equal,
        }));
    }

    fn compare(&mut self, column: &Expr, value: &Expr, is_equal: bool) {
        match column {
            Expr::Identifier(column) => self.meet(None, &column.value, value, is_equal),
            Expr::CompoundIdentifier(parts) => {
                if let [.., table, column] = &parts[..] {
                    self.meet(Some(&table.value), &column.value, value, is_equal);
                }
            }
            _ => {}
        }
    }
}

impl Visitor for Syntax {
    type Break = ();

    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
        self.has_derived_tables |= query.with.is_some();
        let tables = query.with.iter().flat_map(|with| &with.cte_tables);
        self.own_names.extend(tables.map(|table| table.alias.name.value.clone()));
        ControlFlow::Continue(())
    }

    fn pre_visit_relation(&mut self, relation: &ObjectName) -> ControlFlow<()> {
        self.relations.extend(name(relation));
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<()> {
        match plain_table(factor) {
            Some((table, alias)) => {
                self.aliases.push((alias.map_or(table.split().1, |it| &it.value).into(), table));
            }
            None => self.has_derived_tables |= !matches!(factor, TableFactor::NestedJoin { .. }),
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        use BinaryOperator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
        match expr {
            Expr::BinaryOp { left, op: op @ (Eq | NotEq | Lt | LtEq | Gt | GtEq), right } => {
                self.compare(left, right, *op == Eq);
                self.compare(right, left, *op == Eq);
            }
            Expr::In { expr, target: ast::InTarget::List(list), .. } => {
                list.iter().for_each(|value| self.compare(expr, value, false));
            }
            Expr::Between { expr, low, high, .. } => {
                [low, high].iter().for_each(|value| self.compare(expr, value, false));
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

fn filtered(from: &TableWithJoins, filter: &Expr, assigned: Option<Vec<String>>) -> Option<Action> {
    let (table, alias) = plain_table(&from.relation)?;
    // Another table may change between the query and the statement.
    let has_subquery = ast::visit_relations(filter, |_| ControlFlow::Break(())).is_break();
    let alias = alias.map(ToString::to_string);
    (from.joins.is_empty() && !has_subquery).then_some(Action::Filtered { table, alias, assigned })
}

fn plain_table(factor: &TableFactor) -> Option<(Name, Option<&ast::Ident>)> {
    let TableFactor::Table { name: table, alias, args: None, .. } = factor else { return None };
    Some((name(table)?, alias.as_ref().map(|alias| &alias.name)))
}

fn output_position(query: &ast::Query, outputs: &[&str], term: &Expr) -> Option<usize> {
    if let Expr::Identifier(word) = term {
        return outputs.iter().position(|name| name.eq_ignore_ascii_case(&word.value));
    }
    if let Ok(ordinal) = term.to_string().parse::<usize>() {
        return ordinal.checked_sub(1).filter(|&position| position < outputs.len());
    }
    let SetExpr::Select(select) = &*query.body else { return None };
    let expression = |item: &'_ SelectItem| match item {
        SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => {
            Some(expr == term)
        }
        _ => None,
    };
    let matches: Vec<bool> = select.projection.iter().map(expression).collect::<Option<_>>()?;
    matches.iter().position(|&is_term| is_term)
}

fn name(object: &ObjectName) -> Option<Name> {
    object.0.iter().map(|part| part.as_ident().cloned()).collect::<Option<_>>().map(Name)
}

fn last_word(object: &ObjectName) -> Option<String> {
    Some(object.0.last()?.as_ident()?.value.clone())
}

fn placeholder(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Nested(inner) => placeholder(inner),
        Expr::Value(value) => match &value.value {
            Value::Placeholder(marker) => marker.strip_prefix(':'),
            _ => None,
        },
        _ => None,
    }
}
