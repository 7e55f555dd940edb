"""Mocks: services that Faultbox itself serves, with one module for each way of speaking."""
