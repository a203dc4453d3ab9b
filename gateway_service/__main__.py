from gateway_service.cli import main

if __name__ == "__main__":
    main(prog_name="rollout-gateway")
