"""ACL users, with Redis's rule language.

A *user* has passwords and one or more *selectors*. A selector is a set of commands, key patterns
and channel patterns, and a request is allowed if one selector allows all of it. The catalog
supplies each command's categories, the positions of its keys, and the access that it needs to them.

Each session refers to its `User`. A change is applied to a copy and validated, and only then
assigned to that object, so it is atomic and takes effect on every connection's next command.
Dispatch reads `User.is_restricted` for each request, and checks nothing more if it is false.

table      the users of one engine, and the ACL file
user       passwords and flags; parses and formats a user's rules
selector   command, key and channel rules, and the check of a request
log        the recent denials, for ACL LOG
"""
