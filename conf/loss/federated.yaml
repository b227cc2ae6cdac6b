name: federated
