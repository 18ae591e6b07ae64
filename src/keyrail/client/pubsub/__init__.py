"""Publish/subscribe.

subscription  the objects that users hold
listener      the caller's side of a subscription: it sends requests and waits for messages
connection    one shared connection and its reader: routing and reconnection
channels      matches replies to requests, counts references and distributes messages
subscriber    the state of a subscription that a listener and a connection share
messages      each subscription's bounded queue, and decoding
"""
