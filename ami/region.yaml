AWSTemplateFormatVersion: "2010-09-09"
Description: What an EC2E broker needs in a further region. Made by ec2e setup, removed by ec2e teardown.

Parameters:
  BrokerId:
    Description: EC2E_BROKER_ID
    Type: String
    AllowedPattern: "[a-z0-9][a-z0-9-]{0,39}"
  VpcId:
    Description: The VPC that instances run in
    Type: String
    AllowedPattern: vpc-\w+
  Subnets:
    Description: The subnets that instances run in
    Type: String

Resources:
  # The site's stack lets the broker use a group with this tag.
  SecurityGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: EC2E instances, which accept no connection
      VpcId: !Ref VpcId
      Tags:
        - {Key: "ec2e:broker", Value: !Ref BrokerId}

Outputs:
  SecurityGroup:
    Description: EC2E_ROUTE_<route>_SECURITY_GROUPS
    Value: !GetAtt SecurityGroup.GroupId
  Subnets:
    Description: EC2E_ROUTE_<route>_SUBNETS
    Value: !Ref Subnets
